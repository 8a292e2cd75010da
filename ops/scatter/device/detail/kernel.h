// The first step of `scatter_add`.
//
// With hardware atomics it is the only one, and an item is an element. Otherwise an item is a row,
// and becomes one record. Those are made in the order of the rows, so a stable sort needs no more
// in a key than the destination.
#pragma once

#include <tilepipe/ops/scatter/device/detail/records.h>

namespace tilepipe::detail {

struct ScatterAddParams {
  StridedRows index = {};
  int index_bytes = 8;
  SourceRows source = {};
  StridedRows target = {};
  i64 destinations = 0;
  i64 width = 1;
  FaultLog faults = {};
  GlobalPtr<u32> keys = {};  // Null for hardware atomics.
  GlobalPtr<u32> payloads = {};
  bool payload_is_value = false;
};

template <class T> struct ScatterAdd {
  using Params = ScatterAddParams;

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    const bool records = p.keys.address != 0;
    const i64 row = records || p.width == 1 ? i : i / p.width;
    const i64 col = records ? 0 : i - row * p.width;
    const i64 to = p.index_bytes == 8 ? p.index.at<const i64>(row, 0).load()
                                      : p.index.at<const i32>(row, 0).load();
    const bool inside = to >= 0 && to < p.destinations;
    if (!inside && col == 0) p.faults.stray(row, to);
    if (!records) {
      if (inside) isa::red<Combine::kAdd>(p.target.at<T>(to, col), p.source.load<T>(row, col));
      return;
    }
    // A stray row adds nothing to the first. A key of its own could cost the sort another pass.
    (p.keys + row).store(inside ? static_cast<u32>(to) : 0);
    if (p.payload_is_value) {
      (p.payloads + row)
          .store(to_payload(inside ? p.source.load<T>(row, 0) : neutral<Combine::kAdd, T>()));
    } else {
      (p.payloads + row).store(inside ? static_cast<u32>(row) : SourceRows::kNoRow);
    }
  }
};

}  // namespace tilepipe::detail
