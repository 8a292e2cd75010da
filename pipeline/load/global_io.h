// Between a warp's registers and global memory, at any strides and from any place. What is outside
// the matrix's rows and columns reads as zero and is not written; the batch must exist.
//
//   const auto x = load_tile<64>(p.x.window(row, col, batch));
//   const auto bias = load_col_values<64>(p.bias.window(0, col));
//   store_tile(p.y.window(row, col, batch), x + bias);
//
// An access moves two neighbours of each thread. For bulk data, TMA and shared memory are faster.
#pragma once

#include <tilepipe/pipeline/load/global_matrix.h>
#include <tilepipe/pipeline/registers/detail/runs.h>

namespace tilepipe {
namespace detail {

// Whether each of a thread's runs is one access, and lies wholly inside or outside.
template <int Run, class T, bool Transposed>
constexpr bool has_whole_runs(const GlobalWindow<T, Transposed>& window) {
  return !Transposed && window.matrix.template has_vectors<Run>() && window.origin.col % Run == 0 &&
         window.matrix.cols % Run == 0;
}

// N elements along a tile's row from `at`, in one access.
template <int N, class T, bool Transposed>
TILEPIPE_DEVICE Vector<Mutable<T>, N> load_inside(const GlobalWindow<T, Transposed>& window,
                                                  Coord at, Site site) {
  const auto [row, col] = window.place_of(at);
  Vector<Mutable<T>, N> values{};
  if (window.matrix.contains(row, col))
    values = window.matrix(row, col, window.batch).template load<N>(site);
  return values;
}
template <class T, bool Transposed, class V>
TILEPIPE_DEVICE void store_inside(const GlobalWindow<T, Transposed>& window, Coord at,
                                  const V& values, Site site) {
  const auto [row, col] = window.place_of(at);
  if (window.matrix.contains(row, col)) window.matrix(row, col, window.batch).store(values, site);
}

}  // namespace detail

// 16 x `Cols` from the window's place on, in the matrix's element type.
template <int Cols, class T, bool Transposed>
TILEPIPE_DEVICE auto load_tile(const GlobalWindow<T, Transposed>& window,
                               Site site = Site::here()) {
  using Value = detail::Mutable<T>;
  using Tile = RegisterTile<Value, Cols>;
  constexpr int kRun = detail::kOwnRun<Value>;
  if (detail::has_whole_runs<kRun>(window)) {
    return detail::gather_runs<Value, Cols, kRun>(
        [&](int first) { return detail::load_inside<kRun>(window, Tile::coord(first), site); });
  }
  return detail::gather_runs<Value, Cols, kRun>([&](int first) {
    Vector<Value, kRun> run;
    TILEPIPE_UNROLL
    for (int i = 0; i < kRun; ++i)
      run[i] = detail::load_inside<1>(window, Tile::coord(first + i), site)[0];
    return run;
  });
}

// Writes a tile there, as `convert` rounds to the matrix's type. Only its first `rows` are written.
template <class T, bool Transposed, WholeTile X>
TILEPIPE_DEVICE void store_tile(const GlobalWindow<T, Transposed>& window, const X& x,
                                int rows = kWarpRows, Site site = Site::here()) {
  constexpr int kRun = detail::kOwnRun<T>;
  const auto tile = convert<detail::Mutable<T>>(x, site);
  if (detail::has_whole_runs<kRun>(window)) {
    return detail::scatter_runs<kRun>(tile, site, [&](int first, auto run) {
      if (tile.coord(first).row < rows) detail::store_inside(window, tile.coord(first), run, site);
    });
  }
  detail::scatter_runs<kRun>(tile, site, [&](int first, auto run) {
    TILEPIPE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (tile.coord(first).row < rows)
        detail::store_inside(window, tile.coord(first + i), run[i], site);
    }
  });
}

// 16 elements down a column as `RowValues`, or `Cols` along a row as `ColValues`, in f32. A vector
// is bound as one row, so its `RowValues` are those of `window(0, first).transposed()`.
template <class T, bool Transposed>
TILEPIPE_DEVICE RowValues load_row_values(const GlobalWindow<T, Transposed>& window,
                                          Site site = Site::here()) {
  return detail::generate<RowValues>([&](int i) {
    return detail::to_float(detail::load_inside<1>(window, {detail::own_coord(i).row, 0}, site)[0]);
  });
}
template <int Cols, class T, bool Transposed>
TILEPIPE_DEVICE ColValues<Cols> load_col_values(const GlobalWindow<T, Transposed>& window,
                                                Site site = Site::here()) {
  return detail::generate<ColValues<Cols>>([&](int i) {
    return detail::to_float(detail::load_inside<1>(window, {0, detail::own_coord(i).col}, site)[0]);
  });
}

// Writes `RowValues` down a column, or `ColValues` along a row.
template <class T, bool Transposed, TileValues X>
  requires(!WholeTile<X>)
TILEPIPE_DEVICE void store_values(const GlobalWindow<T, Transposed>& window, const X& x,
                                  Site site = Site::here()) {
  detail::for_each_value(x, [&](Coord at, float value) {
    detail::store_inside(window, at, detail::from_float<detail::Mutable<T>>(value), site);
  });
}

}  // namespace tilepipe
