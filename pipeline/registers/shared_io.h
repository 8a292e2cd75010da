// Between a warp's registers and shared memory. The whole warp makes each call.
//
//   const auto x = load_tile(warp_rows(stage.tile<0>(), role.warp));
//   store_tile(warp_rows(result.transposed(), role.warp), x * 2);
//   role.sync();  // Before another warp, an MMA or TMA reads it
//
// Any layout works. With `k_major` and its 128-byte swizzle no access meets a bank conflict, and
// nor does one through a `transposed()` view of 16 or 32 bits.
#pragma once

#include <tilepipe/pipeline/registers/detail/runs.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/matrix.h>

namespace tilepipe {

// The 16 rows of a shared tile that are warp `warp`'s, and the 64 of a warpgroup.
template <class T, Layout L>
constexpr auto warp_rows(TensorView<SharedPtr<T>, L> tile, int warp, Site site = Site::here()) {
  return tile.template tile<kWarpRows, decltype(tile)::kCols>(warp, 0, site);
}
template <class T, Layout L>
constexpr auto warpgroup_rows(TensorView<SharedPtr<T>, L> tile, int warpgroup,
                              Site site = Site::here()) {
  return tile.template tile<kWarpgroupRows, decltype(tile)::kCols>(warpgroup, 0, site);
}

// Writes 16 rows of `to`, from its column 0, with this warp's part of `from`, from `first_col`. It
// stops where `from` ends.
template <class T, Layout L, class From, int Cols>
TILEPIPE_DEVICE void store_rows(TensorView<SharedPtr<T>, L> to,
                                const RegisterTile<From, Cols>& from, int first_col = 0,
                                Site site = Site::here()) {
  constexpr int kCols = decltype(to)::kCols;
  static_assert(decltype(to)::kRows == kWarpRows && kCols % 16 == 0 && Cols % 16 == 0,
                "A warp stores 16 rows by a multiple of 16 of its columns.");
  const Coord start = matrix_move_start<false>(isa::lane_index());
  TILEPIPE_UNROLL
  for (int col = 0; col < kCols; col += 16) {
    if (first_col + col >= Cols) continue;
    const int first_pair = AccumulatorMap::pair_at(first_col + col);
    if constexpr (sizeof(T) == 2) {
      Vector<u32, 4> pairs;
      TILEPIPE_UNROLL
      for (int i = 0; i < 4; ++i)
        pairs[i] = bit_cast<u32>(from.template pair<T>(first_pair + i, site));
      isa::stmatrix(to(start.row, col + start.col, site), pairs, site);
    } else {
      TILEPIPE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Coord at = from.coord(2 * i);
        to(at.row, col + at.col, site).store(from.template pair<T>(first_pair + i, site), site);
      }
    }
  }
}

namespace detail {

// How a warp reaches 16 rows of a shared tile.
template <class View> struct WarpAccess {
  static_assert(View::kRows == kWarpRows, "A warp moves 16 rows: pass warp_rows(tile, warp).");
  using T = Mutable<typename View::Element>;
  static constexpr int kBytes = sizeof(T);
  static constexpr int kCols = View::kCols;
  static constexpr int kStep = 32 / kBytes;  // The columns of four matrices.
  static constexpr bool kAlongRows = kBytes < 4 && kCols % kStep == 0 && kRun<View> * kBytes == 16;
  static constexpr bool kDownColumns = kBytes == 2 && kCols % kStep == 0 && kColumnRun<View> == 8;
  static constexpr bool kPairs = kBytes == 4 && kRun<View> >= 2;
  // Neighbouring rows have the same pair of 16-byte pieces under the 128-byte swizzle. So odd rows
  // take their groups of 8 columns in another order.
  static constexpr bool kCrossed =
      kPairs && kCols % 32 == 0 && View::kLayout.swizzle == Swizzle::of_bytes(128);

  TILEPIPE_DEVICE static auto matrix_row(View view, int col, Site site) {
    const Coord start = matrix_move_start<kDownColumns>(isa::lane_index());
    return kDownColumns ? view(start.col, col + start.row, site)
                        : view(start.row, col + start.col * (kStep / 16), site);
  }
  TILEPIPE_DEVICE static bool crosses() { return kCrossed && (own_coord(0).row & 1) != 0; }
  TILEPIPE_DEVICE static auto pair_place(View view, int pair, Site site) {
    const Coord at = own_coord(2 * pair);
    return view(at.row, at.col ^ (crosses() ? 16 : 0), site);
  }
  // From the order of the accesses to that of the registers, or back.
  TILEPIPE_DEVICE static RegisterTile<T, kCols> uncrossed(const RegisterTile<T, kCols>& x,
                                                          Site site) {
    constexpr int kOther = kCrossed ? AccumulatorMap::value_at(0, 2) : 0;
    RegisterTile<T, kCols> result;
    TILEPIPE_UNROLL
    for (int i = 0; i < kCols / 2; ++i) {
      const auto own = x.registers[{i, site}];
      const auto other = x.registers[{i ^ kOther, site}];
      result.registers[i] = crosses() ? other : own;
    }
    return result;
  }
};

}  // namespace detail

// A view of 16 rows, in its own element type.
template <class T, Layout L>
TILEPIPE_DEVICE auto load_tile(TensorView<SharedPtr<T>, L> view, Site site = Site::here()) {
  using Access = detail::WarpAccess<decltype(view)>;
  using Value = typename Access::T;
  constexpr int kCols = Access::kCols;
  if constexpr (Access::kAlongRows || Access::kDownColumns) {
    return detail::gather_runs<Value, kCols, Access::kStep / 2>([&](int first) {
      return isa::ldmatrix<4, Access::kDownColumns>(Access::matrix_row(view, 2 * first, site),
                                                    site);
    });
  } else if constexpr (Access::kPairs) {
    return Access::uncrossed(
        detail::gather_runs<Value, kCols, 2>([&](int first) {
          return Access::pair_place(view, first / 2, site).template load<2>(site);
        }),
        site);
  } else {
    constexpr int kRun = detail::kOwnRun<Value>;
    return detail::gather_runs<Value, kCols, kRun>([&](int first) {
      const Coord at = RegisterTile<Value, kCols>::coord(first);
      return detail::load_run<kRun>(view, at.row, at.col, site);
    });
  }
}

// Writes a tile to a view of 16 rows and as many columns, as `convert` rounds to the view's type.
template <class T, Layout L, WholeTile X>
TILEPIPE_DEVICE void store_tile(TensorView<SharedPtr<T>, L> view, const X& x,
                                Site site = Site::here()) {
  using Access = detail::WarpAccess<decltype(view)>;
  using Value = typename Access::T;
  static_assert(X::kCols == Access::kCols, "The view and the tile differ in their columns.");
  const auto tile = convert<Value>(x, site);
  if constexpr (Access::kAlongRows || Access::kDownColumns) {
    detail::scatter_runs<Access::kStep / 2>(tile, site, [&](int first, auto run) {
      isa::stmatrix<Access::kDownColumns>(Access::matrix_row(view, 2 * first, site),
                                          bit_cast<Vector<u32, 4>>(run), site);
    });
  } else if constexpr (Access::kPairs) {
    detail::scatter_runs<2>(Access::uncrossed(tile, site), site, [&](int first, auto run) {
      Access::pair_place(view, first / 2, site).store(run, site);
    });
  } else {
    detail::scatter_runs<detail::kOwnRun<Value>>(tile, site, [&](int first, auto run) {
      const Coord at = tile.coord(first);
      detail::store_run(view, at.row, at.col, run, site);
    });
  }
}

// The same for an MMA role's result. `tile` is the block's, and `warp` counts in the role.
template <class T, Layout L, class From, int Rows, int Cols, int ChunkCols>
TILEPIPE_DEVICE void store_tile(TensorView<SharedPtr<T>, L> tile,
                                const WarpgroupTile<From, Rows, Cols, ChunkCols>& result, int warp,
                                Site site = Site::here()) {
  TILEPIPE_UNROLL
  for (int i = 0; i < WarpgroupTile<From, Rows, Cols, ChunkCols>::kChunks; ++i) {
    const Coord at = result.origin(warp, i);
    store_tile(
        tile.template tile<kWarpRows, ChunkCols>(at.row / kWarpRows, at.col / ChunkCols, site),
        result.chunks[i], site);
  }
}

// 16 elements of a shared tile's column as `RowValues`, or `Cols` of a row as `ColValues`, in f32.
// The first is at (row, col), and for `ColValues` that column is even. To read the other way, pass
// a `transposed()` view.
template <class T, Layout L>
TILEPIPE_DEVICE RowValues load_row_values(TensorView<SharedPtr<T>, L> tile, int row = 0,
                                          int col = 0, Site site = Site::here()) {
  return detail::generate<RowValues>([&](int i) {
    return detail::to_float(tile(row + detail::own_coord(i).row, col, site).load(site));
  });
}
template <int Cols, class T, Layout L>
TILEPIPE_DEVICE ColValues<Cols> load_col_values(TensorView<SharedPtr<T>, L> tile, int row = 0,
                                                int col = 0, Site site = Site::here()) {
  isa::require(col % 2 == 0, "ColValues start at an even column", site);
  ColValues<Cols> values;
  TILEPIPE_UNROLL
  for (int group = 0; group < Cols / 8; ++group) {
    const int own = detail::own_coord(AccumulatorMap::value_at(0, group)).col;
    const auto pair = detail::widened(detail::load_run<2>(tile, row, col + own, site));
    values[2 * group] = pair[0];
    values[2 * group + 1] = pair[1];
  }
  return values;
}

// Writes `RowValues` down a column, or `ColValues` along a row, from (row, col) on.
template <class T, Layout L, TileValues X>
  requires(!WholeTile<X>)
TILEPIPE_DEVICE void store_values(TensorView<SharedPtr<T>, L> tile, const X& x, int row = 0,
                                  int col = 0, Site site = Site::here()) {
  detail::for_each_value(x, [&](Coord at, float value) {
    tile(row + at.row, col + at.col, site)
        .store(detail::from_float<detail::Mutable<T>>(value), site);
  });
}

// Shared memory for `reduce_warps` of values of type X among the warps of role R. Put its `Storage`
// in `Smem`, and pass `view()`.
template <class R, TileValues X>
using WarpScratch = SMemArray<float, R::kWarps * kWarpThreads * detail::ExtentOf<X>::kSlots>;

// `combine` over the same values of every warp of a role or its team, in the warps' order. All of
// them call it and get the result, and `scratch` is then free again.
template <class R, int N, TileValues X, class F>
TILEPIPE_DEVICE auto reduce_warps(R role, SMemArray<float, N> scratch, const X& x, F combine,
                                  Site site = Site::here()) {
  using Result = detail::ResultOf<X>;
  using Extent = detail::ExtentOf<Result>;
  static_assert(N >= WarpScratch<R, Result>::num_elements,
                "The scratch is too small: declare it as WarpScratch<Role, Values>.");
  const auto place = [&](int warp, int element) {
    return scratch.at(
        (warp * Extent::kSlots + Extent::slot_of(element)) * kWarpThreads + isa::lane_index(),
        site);
  };
  TILEPIPE_UNROLL
  for (int slot = 0; slot < Extent::kSlots; ++slot) {
    const int i = Extent::element_of(slot);
    place(role.warp, i).store(detail::element_in(x, i, site), site);
  }
  role.sync(site);
  const int first = role.warp / R::kTeamWarps * R::kTeamWarps;
  const auto result = detail::generate<Result>([&](int i) {
    float value = place(first, i).load(site);
    TILEPIPE_UNROLL
    for (int warp = 1; warp < R::kTeamWarps; ++warp)
      value = combine(value, place(first + warp, i).load(site));
    return value;
  });
  role.sync(site);
  return result;
}

}  // namespace tilepipe
