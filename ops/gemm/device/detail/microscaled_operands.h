// Blackwell's microscaled operands: e4m3 and e2m1, with the scales that the tensor cores apply. fp4
// travels as u8.
#pragma once

#include <tilepipe/ops/gemm/device/params.h>
#include <tilepipe/pipeline/load/detail/scale_source.h>
#include <tilepipe/pipeline/load/detail/spread_source.h>
#include <tilepipe/pipeline/payload.h>

namespace tilepipe::detail {

// A config's tiles, for the kernel and for the host.
struct MicroscaledTiles {
  GemmConfig config;

  constexpr bool spreads(DType type) const { return type == DType::kE2m1 && config.spreads_fp4; }
  // The elements in each column of a tile.
  constexpr int packing(DType type) const {
    return type == DType::kE2m1 && !config.spreads_fp4 ? 2 : 1;
  }
  constexpr Layout values(DType type, int rows) const {
    const int bytes = config.tile_k() / packing(type);
    return k_major(1, rows, bytes, min_of(bytes, 128));
  }
  constexpr int scales_per_row() const { return config.tile_k() / config.scale_block; }
  // They come in whole atoms.
  constexpr Layout scales(int rows) const {
    return scale_factor_layout(round_up(rows, kScaleAtomRows), scales_per_row());
  }
};

// The host fills this with plain handles, since it has the config only as a run-time value.
template <class Dense = GemmParams<>, class ScalesA = ScaleHandle<>, class ScalesB = ScaleHandle<>>
struct MicroscaledParams : Dense {
  ScalesA a_scales;
  ScalesB b_scales;
  // TMA sees the scales of a batch as one matrix, in which each starts this many rows lower.
  int a_batch_rows;
  int b_batch_rows;
};

// See `KernelOperands`.
template <GemmConfig C> struct MicroscaledOperands {
  // Named, since g++ 12 fails on a call as the argument of an alias template.
  static constexpr MicroscaledTiles kTiles{C};
  static constexpr Layout kA = kTiles.values(C.input, C.held_m());
  static constexpr Layout kB = kTiles.values(C.input_b, C.held_n());
  static constexpr Layout kScalesA = kTiles.scales(C.tile_m);
  static constexpr Layout kScalesB = kTiles.scales(C.tile_n);
  static constexpr Multicast kShareA = C.share_a();
  static constexpr bool kHalves = C.halves();
  static constexpr bool kHoldsHalves = C.holds_halves();
  static constexpr bool kSwapped = C.swapped();
  static constexpr int kLoadThreads = C.tma_operands && C.tma_scales ? 1 : kWarpgroupThreads;
  static constexpr u32 kWeightTiles = kSwapped ? tile_mask(0, 2) : tile_mask(1, 3);

  template <DType Type> using Stored = Select<Type == DType::kE2m1, u8, FloatOf<Type>>;
  using Scale = Select<C.scale_block == 16, ue4m3, ue8m0>;
  using A = SMemTile<Stored<C.input>, kA>;
  using B = SMemTile<Stored<C.input_b>, kB>;
  using Sfa = SMemTile<Scale, kScalesA>;
  using Sfb = SMemTile<Scale, kScalesB>;
  // The payload has the MMA's first operand first.
  using Tiles =
      Select<kSwapped, BlockScaledPayload<B, A, Sfb, Sfa>, BlockScaledPayload<A, B, Sfa, Sfb>>;

  template <class Tile>
  using Values = Select<C.spreads_fp4 && kSame<typename Tile::Element, u8>,
                        Select<C.tma_operands, TmaSpreadSource<Tile>, StridedSpreadSource<Tile>>,
                        Source<Tile, C.tma_operands>>;
  template <class Tile> using Scales = Select<C.tma_scales, TmaScales<Tile>, GatheredScales<Tile>>;
  template <class Sink>
  using Params = MicroscaledParams<
      GemmParams<Select<kShareA.blocks == 1, Values<A>, TmaSource<A, kShareA>>,
                 Select<kHoldsHalves, HalvesSource<Values<HalfOf<B>>>, Values<B>>, Sink>,
      Scales<Sfa>, Scales<Sfb>>;

  template <class Params> TILEPIPE_DEVICE static void prefetch(const Params& p) {
    tilepipe::prefetch(p.a, p.b, p.a_scales, p.b_scales, p.d);
  }

  template <class Params, class Work>
  TILEPIPE_DEVICE static auto boxes(const Params& p, const Work& work, Coord origin, int k) {
    constexpr int kPackingA = kTiles.packing(C.input);
    constexpr int kPackingB = kTiles.packing(C.input_b);
    const Coord held = held_origin<C>(origin, p.schedule.n);
    const auto a = p.a.at(held.row, quotient(k, kPackingA), work.a_batch());
    const auto b = p.b.at(held.col, quotient(k, kPackingB), work.b_batch());
    const auto [sfa, sfb] = scale_boxes(p, work, origin, quotient(k, C.scale_block));
    if constexpr (kSwapped) {
      return bundle(b, a, sfb, sfa);
    } else {
      return bundle(a, b, sfa, sfb);
    }
  }

 private:
  template <class Params, class Work>
  static constexpr auto scale_boxes(const Params& p, const Work& work, Coord origin, int block) {
    if constexpr (C.tma_scales) {
      const int first = work.b_batch() * p.b_batch_rows;
      return bundle(p.a_scales.at(work.a_batch() * p.a_batch_rows + origin.row, block),
                    kHalves
                        ? p.b_scales.halves_at(first + (origin.col >> 1), p.schedule.n >> 1, block)
                        : p.b_scales.at(first + origin.col, block));
    } else {
      return bundle(p.a_scales.at(origin.row, block, work.a_batch()),
                    kHalves ? p.b_scales.halves_at(origin.col, p.schedule.n, block, work.b_batch())
                            : p.b_scales.at(origin.col, block, work.b_batch()));
    }
  }
};

}  // namespace tilepipe::detail
