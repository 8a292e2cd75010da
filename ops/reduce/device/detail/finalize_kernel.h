// Sums a tile workspace over its last axis, in ascending order. An item is one sum.
#pragma once

#include <tilepipe/ops/reduce/device/detail/fold.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe::detail {

struct SumTilesParams {
  static constexpr int kMaxAxes = 4;
  struct Axis {
    i64 size = 1;
    i64 in_stride = 0;
    i64 out_stride = 0;
  };

  u64 in = 0;
  u64 out = 0;
  Axis axes[kMaxAxes] = {};  // Of the base shape, innermost first.
  i64 tiles = 0;
  i64 tile_stride = 0;
};

template <class In, class Out> struct SumTiles {
  using Params = SumTilesParams;
  using Sum = Widened<In>;

  TILEPIPE_DEVICE static void item(const Params& p, i64 index) {
    GlobalPtr<const In> in{p.in};
    GlobalPtr<Out> out{p.out};
    TILEPIPE_UNROLL
    // NOLINTNEXTLINE(modernize-loop-convert): unrolled loops use indices.
    for (int i = 0; i < Params::kMaxAxes; ++i) {
      const Params::Axis& axis = p.axes[i];
      // The last axis in use needs no division.
      const i64 outer = index < axis.size ? 0 : index / axis.size;
      in = in + (index - outer * axis.size) * axis.in_stride;
      out = out + (index - outer * axis.size) * axis.out_stride;
      index = outer;
    }
    const Sum start = p.tiles == 0 ? Sum{} : neutral<Combine::kAdd, Sum>();
    const auto load = [&](i64 tile) { return (in + tile * p.tile_stride).load(); };
    out.store(converted<Out>(fold<Combine::kAdd>(start, p.tiles, load)));
  }
};

}  // namespace tilepipe::detail
