// Sorted records, and the rows that they point to.
#pragma once

#include <tilepipe/ops/reduce/device/detail/fold.h>
#include <tilepipe/ops/scatter/device/detail/handle.h>

namespace tilepipe::detail {

// Places that hold no record have keys of all ones, so they come last, past every destination.
struct SortedRecords {
  u64 keys = 0;
  GlobalPtr<const u32> payloads = {};
  i64 count = 0;
  int key_bytes = 4;
  int thread_bits = 0;

  TILEPIPE_DEVICE u64 destination(i64 place) const {
    if (key_bytes == 4) return (GlobalPtr<const u32>{keys} + place).load();
    return (GlobalPtr<const u64>{keys} + place).load() >> thread_bits;
  }

  // The first place from `low` to before `high` whose destination is `wanted` or more, else `high`.
  TILEPIPE_DEVICE i64 lower_bound(u64 wanted, i64 low, i64 high) const {
    while (low < high) {
      const i64 middle = low + (high - low) / 2;
      const bool before = destination(middle) < wanted;
      low = before ? middle + 1 : low;
      high = before ? high : middle;
    }
    return low;
  }

  // Where the run of `wanted` that is under way at `place` ends. Most runs are short, so the search
  // doubles its way out.
  TILEPIPE_DEVICE i64 end_of_run(u64 wanted, i64 place) const {
    i64 step = 1;
    while (place + step < count && destination(place + step) == wanted) step *= 2;
    return lower_bound(wanted + 1, place + step / 2, min_of(place + step, count));
  }
};

struct StridedRows {
  u64 address = 0;
  i64 row_stride = 1;
  i64 col_stride = 0;

  template <class T> constexpr GlobalPtr<T> at(i64 row, i64 col) const {
    return GlobalPtr<T>{address} + (row * row_stride + col * col_stride);
  }
};

// The values to scatter.
struct SourceRows {
  static constexpr u32 kNoRow = ~0U;  // The payload of a row that is left out.

  StridedRows rows = {};
  double alpha = 1;

  // Times alpha, rounded to T. It has no branch, so that several loads can be in flight.
  template <class T> TILEPIPE_DEVICE T load(i64 row, i64 col) const {
    const T value = rows.at<const T>(row, col).load();
    const T product = times_alpha(value);
    return alpha == 1 ? value : product;
  }

 private:
  template <class T> TILEPIPE_DEVICE T times_alpha(T value) const {
    if constexpr (!is_float(kDTypeOf<T>)) {
      return static_cast<T>(static_cast<u64>(value) * static_cast<u64>(static_cast<i64>(alpha)));
    } else if constexpr (kSame<T, double>) {
      return value * alpha;
    } else {
      return converted<T>(isa::mul_rn(converted<float>(value), static_cast<float>(alpha)));
    }
  }
};

}  // namespace tilepipe::detail
