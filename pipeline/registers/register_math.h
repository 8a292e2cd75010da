// All the arithmetic on register tiles, and maps that change a tile in place.
//
//   map(scores, [&](float x, Coord at) { return at.col <= at.row ? x : kMinusInfinity; });
//   map(scores, row_max(scores), [](float x, float top) { return x - top; });
#pragma once

#include <tilepipe/pipeline/registers/arithmetic.h>
#include <tilepipe/pipeline/registers/rearrange.h>
#include <tilepipe/pipeline/registers/reductions.h>

namespace tilepipe {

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

}  // namespace tilepipe
