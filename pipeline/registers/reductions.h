// Reductions and prefix sums of a warp's tile, along its rows or down its 16 rows' columns. The
// whole warp makes each call, and the order of the operations is fixed.
//
//   const RowValues largest = row_max(scores);
//   const ColValues<64> sums = col_sum(a * b);
//
// shared_io.h has `reduce_warps`, to go on across the warps of a role.
#pragma once

#include <tilepipe/pipeline/registers/arithmetic.h>

namespace tilepipe {

// `combine` over `Lanes` neighbouring lanes, in a fixed order. Every lane gets the result.
template <int Lanes = kWarpThreads, class F>
TILEPIPE_DEVICE float reduce_lanes(float value, F combine, Site site = Site::here()) {
  static_assert(Lanes >= 1 && Lanes <= kWarpThreads && (Lanes & (Lanes - 1)) == 0,
                "A reduction takes 1, 2, 4, 8, 16 or 32 lanes.");
  TILEPIPE_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2)
    value = combine(value, isa::shfl_xor(value, mask, site));
  return value;
}

// The first half of a row reduction: over this thread's own elements, with no shuffle.
template <int Cols, class F>
TILEPIPE_DEVICE RowValues reduce_own(const RegisterTile<float, Cols>& tile, RowValues start,
                                     F combine, Site site = Site::here()) {
  TILEPIPE_UNROLL
  for (int i = 0; i < Cols / 2; ++i) {
    const int row = AccumulatorMap::half_of(i);
    start[row] = combine(start[row], tile[{i, site}]);
  }
  return start;
}

// The second half: over the four threads that share each row. A running sum needs it only once.
template <class F>
TILEPIPE_DEVICE RowValues reduce_shared(RowValues own, F combine, Site site = Site::here()) {
  constexpr int kLanes = AccumulatorMap::kLanesPerRow;
  return {
      {reduce_lanes<kLanes>(own[0], combine, site), reduce_lanes<kLanes>(own[1], combine, site)}};
}

// `combine` over each row, or over each column.
template <WholeTile X, class F>
TILEPIPE_DEVICE RowValues row_reduce(const X& x, F combine, Site site = Site::here()) {
  RowValues own;
  TILEPIPE_UNROLL
  for (int i = 0; i < X::kCols / 2; ++i) {
    const int row = AccumulatorMap::half_of(i);
    const float each = detail::element_in(x, i, site);
    own[row] = AccumulatorMap::col_of(i) == 0 ? each : combine(own[row], each);
  }
  return reduce_shared(own, combine, site);
}
template <WholeTile X, class F>
TILEPIPE_DEVICE ColValues<X::kCols> col_reduce(const X& x, F combine, Site site = Site::here()) {
  return detail::generate<ColValues<X::kCols>>([&](int upper) {
    float value = combine(detail::element_in(x, upper, site),
                          detail::element_in(x, upper + AccumulatorMap::value_at(1, 0), site));
    TILEPIPE_UNROLL
    for (int mask = AccumulatorMap::kLanesPerRow; mask < kWarpThreads; mask *= 2)
      value = combine(value, isa::shfl_xor(value, mask, site));
    return value;
  });
}

// At least `floor`. NaN takes no part.
template <int Cols>
TILEPIPE_DEVICE RowValues row_max(const RegisterTile<float, Cols>& tile,
                                  RowValues floor = {{kMinusInfinity, kMinusInfinity}},
                                  Site site = Site::here()) {
  return reduce_shared(reduce_own(tile, floor, Maximum{}, site), Maximum{}, site);
}

// The sum of each row, from +0.
template <int Cols>
TILEPIPE_DEVICE RowValues row_sum(const RegisterTile<float, Cols>& tile, Site site = Site::here()) {
  return reduce_shared(reduce_own(tile, {}, Plus{}, site), Plus{}, site);
}

// The same for a product or a tile of another type, and the other usual reductions.
template <WholeTile X>
  requires(!detail::kSame<X, RegisterTile<float, X::kCols>>)
TILEPIPE_DEVICE RowValues row_max(const X& x, Site site = Site::here()) {
  return row_reduce(x, Maximum{}, site);
}
template <WholeTile X>
  requires(!detail::kSame<X, RegisterTile<float, X::kCols>>)
TILEPIPE_DEVICE RowValues row_sum(const X& x, Site site = Site::here()) {
  return row_reduce(x, Plus{}, site);
}
template <WholeTile X> TILEPIPE_DEVICE RowValues row_min(const X& x, Site site = Site::here()) {
  return row_reduce(x, Minimum{}, site);
}
template <WholeTile X>
TILEPIPE_DEVICE ColValues<X::kCols> col_max(const X& x, Site site = Site::here()) {
  return col_reduce(x, Maximum{}, site);
}
template <WholeTile X>
TILEPIPE_DEVICE ColValues<X::kCols> col_sum(const X& x, Site site = Site::here()) {
  return col_reduce(x, Plus{}, site);
}
template <WholeTile X>
TILEPIPE_DEVICE ColValues<X::kCols> col_min(const X& x, Site site = Site::here()) {
  return col_reduce(x, Minimum{}, site);
}

namespace detail {

// The sum of the values of the lanes before this one, among `Lanes` that are `Stride` apart.
struct Scanned {
  float before;
  float total;
};
template <int Lanes, int Stride> TILEPIPE_DEVICE Scanned scan_lanes(float value, Site site) {
  Scanned sums{0, value};
  TILEPIPE_UNROLL
  for (int mask = Stride; mask < Lanes * Stride; mask *= 2) {
    const float other = isa::shfl_xor(sums.total, mask, site);
    if ((isa::lane_index() & mask) != 0) sums.before = isa::add_rn(other, sums.before);
    sums.total = isa::add_rn(sums.total, other);
  }
  return sums;
}

}  // namespace detail

// Prefix sums along each row of a tile, or along `ColValues`. Each includes its own element.
template <TileValues X> TILEPIPE_DEVICE auto row_cumsum(const X& x, Site site = Site::here()) {
  using Result = detail::ResultOf<X>;
  using Extent = detail::ExtentOf<Result>;
  static_assert(Extent::kCols > 0, "RowValues run down a column: call col_cumsum.");
  Result sums;
  RowValues carry{};
  TILEPIPE_UNROLL
  for (int slot = 0; slot < Extent::kSlots; slot += 2) {
    const int left = Extent::element_of(slot);
    const int row = AccumulatorMap::half_of(left);
    const float first = detail::element_in(x, left, site);
    const float both = isa::add_rn(first, detail::element_in(x, left + 1, site));
    const auto [before, total] = detail::scan_lanes<AccumulatorMap::kLanesPerRow, 1>(both, site);
    const float start = isa::add_rn(carry[row], before);
    sums[slot] = isa::add_rn(start, first);
    sums[slot + 1] = isa::add_rn(start, both);
    carry[row] = isa::add_rn(carry[row], total);
  }
  return sums;
}

// The same down each column of the warp's 16 rows, or down `RowValues`.
template <TileValues X> TILEPIPE_DEVICE auto col_cumsum(const X& x, Site site = Site::here()) {
  using Result = detail::ResultOf<X>;
  using Extent = detail::ExtentOf<Result>;
  static_assert(Extent::kRows, "ColValues run along a row: call row_cumsum.");
  constexpr int kStride = AccumulatorMap::kLanesPerRow;
  Result sums;
  RowValues above{};  // The totals of the upper 8 rows, for a pair of columns.
  TILEPIPE_UNROLL
  for (int slot = 0; slot < Extent::kSlots; ++slot) {
    const int i = Extent::element_of(slot);
    const float own = detail::element_in(x, i, site);
    const auto [before, total] = detail::scan_lanes<kWarpThreads / kStride, kStride>(own, site);
    const float sum = isa::add_rn(before, own);
    sums[slot] =
        AccumulatorMap::half_of(i) == 0 ? sum : isa::add_rn(above[AccumulatorMap::side_of(i)], sum);
    above[AccumulatorMap::side_of(i)] = total;
  }
  return sums;
}

}  // namespace tilepipe
