// Prints a tile from a kernel, in its own rows and columns, on any device.
//
//   if (role.thread() == 0) print("a", stage.tile<0>());  // A tile in memory, by one thread
//   print("sums", sums);                                  // A register tile, by its whole warp
//
// The tile comes in panels of 8 columns. Other warps' lines can fall between, so each line says
// whose it is, and the row and the column at which it starts:
//
//   sums, block 0, warp 1 [  3,   8]:          1.5           -2  ...
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/fragments.h>
#include <tilepipe/layout/tensor_view.h>
#include <tilepipe/runtime/isa/annotate.h>
#include <tilepipe/runtime/isa/print.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {
namespace detail {

inline constexpr int kPanelCols = 8;

// A float as a double and an integer as an i64, which are what `printf` takes. Packed fp4 shows as
// its bytes.
template <class T> constexpr auto printable(T value) {
  if constexpr (requires { value.to_float(); }) {
    return double{value.to_float()};
  } else if constexpr (kSame<T, float> || kSame<T, double>) {
    return double{value};
  } else if constexpr (requires { value.bits; }) {
    return i64{value.bits};
  } else {
    return static_cast<i64>(value);
  }
}

// One call, which a GPU keeps in one piece. Its format must be a literal.
template <class Number, int... I>
TILEPIPE_DEVICE void print_line(const char* name, Coord at, const Number* values,
                                Indices<I...> /*columns*/) {
#define TILEPIPE_FORMATS(HEAD, V)                                                          \
  {HEAD V "\n",         HEAD V V "\n",         HEAD V V V "\n",         HEAD V V V V "\n", \
   HEAD V V V V V "\n", HEAD V V V V V V "\n", HEAD V V V V V V V "\n", HEAD V V V V V V V V "\n"}
  constexpr const char* kFormats[2][kPanelCols] = {
      TILEPIPE_FORMATS("%s, block %d, warp %d [%3d, %3d]:", " %12ld"),
      TILEPIPE_FORMATS("%s, block %d, warp %d [%3d, %3d]:", " %12.6g")};
#undef TILEPIPE_FORMATS
  constexpr const char* kFormat = kFormats[kSame<Number, double> ? 1 : 0][sizeof...(I) - 1];
  isa::print_formatted(kFormat, name, isa::block_index(), isa::thread_index() / kWarpThreads,
                       at.row, at.col, values[I]...);
}

template <int Cols, class View>
TILEPIPE_DEVICE void print_panel(const char* name, const View& tile, int first_col, Site site) {
  TILEPIPE_NO_UNROLL
  for (int row = 0; row < View::kRows; ++row) {
    decltype(printable(tile(0).load())) values[Cols];
    for (int i = 0; i < Cols; ++i)
      values[i] = printable(tile(row + (first_col + i) * View::kRows, site).load(site));
    print_line(name, {row, first_col}, values, IndicesBelow<Cols>{});
  }
}

template <class Tile> TILEPIPE_DEVICE auto own_element(const Tile& tile, int i, Site site) {
  using T = typename Tile::Element;
  if constexpr (requires { tile[0]; }) {
    return printable(static_cast<T>(tile[{i, site}]));
  } else {
    return printable(tile.template pair<T>(i / 2, site)[i % 2]);
  }
}

}  // namespace detail

// Prints a tile in shared or global memory, with its swizzle undone. Each calling thread prints all
// of it, by ordinary loads that the simulator checks like any others. Floats have 6 digits.
template <class Ptr, Layout L>
TILEPIPE_DEVICE void print(const char* name, const TensorView<Ptr, L>& tile,
                           Site site = Site::here()) {
  constexpr int kCols = TensorView<Ptr, L>::kCols;
  constexpr int kRest = kCols % detail::kPanelCols;
  TILEPIPE_NO_UNROLL
  for (int col = 0; col < kCols - kRest; col += detail::kPanelCols)
    detail::print_panel<detail::kPanelCols>(name, tile, col, site);
  if constexpr (kRest > 0) detail::print_panel<kRest>(name, tile, kCols - kRest, site);
  // Every value has been used, so TMA may overwrite the tile with no fence.
  isa::assume_loads_over();
}

// Prints a warp's 16 rows of a register tile. All 32 lanes must call it, after the wait for any MMA
// that owns the tile.
template <class Tile>
  requires(Tile::kElements * 2 == Tile::kCols)
TILEPIPE_DEVICE void print(const char* name, const Tile& tile, Site site = Site::here()) {
  using Number = decltype(detail::own_element(tile, 0, site));
  using Word = detail::Select<detail::kSame<Number, double>, float, i32>;  // Which a shuffle moves.
  constexpr int kValues = AccumulatorMap::kValuesPerGroup;
  constexpr int kRows = kWarpThreads * kValues / detail::kPanelCols;
  // The loops below index at run time, which would take the tile itself out of its registers.
  Word own[Tile::kElements];
  TILEPIPE_UNROLL
  for (int i = 0; i < Tile::kElements; ++i)
    own[i] = static_cast<Word>(detail::own_element(tile, i, site));
  TILEPIPE_NO_UNROLL
  for (int group = 0; group < Tile::kElements / kValues; ++group) {
    Number panel[kRows][detail::kPanelCols];
    TILEPIPE_NO_UNROLL
    for (int i = 0; i < kWarpThreads * kValues; ++i) {
      const Coord at = AccumulatorMap::coord(i / kValues, i % kValues);
      panel[at.row][at.col] = isa::shfl(own[group * kValues + i % kValues], i / kValues, site);
    }
    if (isa::lane_index() != 0) continue;
    TILEPIPE_NO_UNROLL
    for (int row = 0; row < kRows; ++row)
      detail::print_line(name, {row, group * detail::kPanelCols}, panel[row],
                         detail::IndicesBelow<detail::kPanelCols>{});
  }
}

}  // namespace tilepipe
