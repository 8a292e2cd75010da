// Arithmetic on f32 register tiles: maps, and reductions along rows.
//
//   map(scores, [&](float x, Coord at) { return at.col <= at.row ? x : kMinusInfinity; });
//   const RowValues largest = row_max(scores);
//   map(scores, largest, [](float x, float top) { return x - top; });
#pragma once

#include <tilepipe/pipeline/register_tile.h>
#include <tilepipe/runtime/isa/arithmetic.h>

namespace tilepipe {

inline constexpr float kMinusInfinity = bit_cast<float>(0xff800000U);

// One value for each of a thread's two rows: the upper one, and the one 8 below.
using RowValues = Vector<float, 2>;

// Each element becomes `f(element, coordinate)`, with coordinates within the warp's 16 rows.
template <int Cols, class F>
TILEPIPE_DEVICE void map(RegisterTile<float, Cols>& tile, F f, Site site = Site::here()) {
  TILEPIPE_UNROLL
  for (int i = 0; i < Cols / 2; ++i) tile[{i, site}] = f(tile[{i, site}], tile.coord(i));
}

// Each element becomes `f(element, its row's value)`.
template <int Cols, class F>
TILEPIPE_DEVICE void map(RegisterTile<float, Cols>& tile, RowValues rows, F f,
                         Site site = Site::here()) {
  TILEPIPE_UNROLL
  for (int i = 0; i < Cols / 2; ++i)
    tile[{i, site}] = f(tile[{i, site}], rows[AccumulatorMap::half_of(i)]);
}

// Each element becomes `f(element, the same element of other)`.
template <int Cols, class F>
TILEPIPE_DEVICE void map(RegisterTile<float, Cols>& tile, const RegisterTile<float, Cols>& other,
                         F f, Site site = Site::here()) {
  TILEPIPE_UNROLL
  for (int i = 0; i < Cols / 2; ++i) tile[{i, site}] = f(tile[{i, site}], other[{i, site}]);
}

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

struct Maximum {
  TILEPIPE_DEVICE float operator()(float a, float b) const { return isa::max(a, b); }
};
struct Plus {
  TILEPIPE_DEVICE float operator()(float a, float b) const { return isa::add_rn(a, b); }
};
struct Times {
  TILEPIPE_DEVICE float operator()(float a, float b) const { return isa::mul_rn(a, b); }
};

// At least `floor`. NaN takes no part.
template <int Cols>
TILEPIPE_DEVICE RowValues row_max(const RegisterTile<float, Cols>& tile,
                                  RowValues floor = {{kMinusInfinity, kMinusInfinity}},
                                  Site site = Site::here()) {
  return reduce_shared(reduce_own(tile, floor, Maximum{}, site), Maximum{}, site);
}

template <int Cols>
TILEPIPE_DEVICE RowValues row_sum(const RegisterTile<float, Cols>& tile, Site site = Site::here()) {
  return reduce_shared(reduce_own(tile, {}, Plus{}, site), Plus{}, site);
}

}  // namespace tilepipe
