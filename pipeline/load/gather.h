// Sources whose rows are scattered, by a table of pages or of rows in global memory.
//
//   PagedSource<KeyTile, 16> keys;  // [pages, rows of a page, columns]
//   producer.acquire().load(p.keys.at(table, first_key, length, head * 128));
//
// The thread that starts the copies reads the table. An entry that is negative or too great gives
// zeros.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe {
namespace detail {

// A tile that TMA fills `BoxRows` at a time. With `Paged` the table names batches, and else rows.
template <class Tile, int BoxRows, bool Paged> struct GatherBox : WholeTileBox<Tile> {
  static_assert(BoxRows >= 1 && Tile::kRows % BoxRows == 0, "A box's rows must divide the tile's.");
  static constexpr int kBoxes = Tile::kRows / BoxRows;
  static constexpr TmaBox kBox = CheckedBox<Tile, kBoxes>::kBox;

  const MatrixHandle& matrix;
  GlobalPtr<const i32> table;
  int first;
  int end;
  int col;
  int batch;
  Site site;

  template <class Target>
  TILEPIPE_DEVICE void start_tma(Target tile, MbarPtr full, int /*rank*/ = 0) const {
    check_same_tile<Target, Tile, kBoxes>();
    isa::require(first >= 0 && first % BoxRows == 0,
                 "a gather starts at a negative row, or inside a box", site);
    // So many entries are read before their copies start, so that the loads overlap.
    constexpr int kAhead = gcd(kBoxes, 8);
    const u32 page_rows = Paged ? matrix.rows : 1;
    GlobalPtr<const i32> entry = table + first / page_rows;
    u32 in_page = first % page_rows;
    TILEPIPE_NO_UNROLL
    for (int row = 0; row < Tile::kRows; row += kAhead * BoxRows) {
      int rows[kAhead];
      int batches[kAhead];
      TILEPIPE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        const int found = first + row + i * BoxRows < end ? entry.load(site) : -1;
        rows[i] = Paged ? static_cast<int>(in_page) : found;
        batches[i] = Paged ? found : batch;
        in_page = in_page + BoxRows == page_rows ? 0 : in_page + BoxRows;
        entry = entry + (in_page == 0 ? 1 : 0);
      }
      TILEPIPE_UNROLL
      for (int i = 0; i < kAhead * (Tile::kCols / kBox.cols); ++i) {
        const Coord to{row + i % kAhead * BoxRows, i / kAhead * kBox.cols};
        isa::tma_load(tile.ptr + offset_in<Target::kLayout>(to.row, to.col), matrix.map,
                      {col + to.col, rows[i % kAhead], batches[i % kAhead]}, full.address,
                      matrix.policy, site);
      }
    }
  }
};

}  // namespace detail

// A paged cache, bound as [pages, rows of a page, columns]. `bind` refuses pages whose rows are no
// multiple of `BoxRows`, which one copy moves: the greater, the faster.
template <class Tile, int BoxRows> struct PagedSource : MatrixHandle {
  using Box = detail::GatherBox<Tile, BoxRows, true>;
  static constexpr MatrixAccess kAccess{kDTypeOf<typename Tile::Element>,
                                        MatrixAccess::Way::kPagedLoad, Box::kBox};

  // A sequence's rows from `first`, a multiple of `BoxRows`, where `pages` lists its pages in
  // order. Boxes from row `end` on are zeros. The box that `end` falls in comes whole, with
  // whatever its page holds there.
  constexpr Box at(GlobalPtr<const i32> pages, int first, int end, int col = 0,
                   Site site = Site::here()) const {
    return {{}, *this, pages, first, end, col, 0, site};
  }
  TILEPIPE_DEVICE void prefetch() const { isa::prefetch_tensormap(map); }
};

// Any rows of a matrix, such as an expert's tokens. Each row of each panel is a copy of its own, so
// it is slower than a `TmaSource`. A panel's row is a multiple of 128 bytes.
template <class Tile> struct GatherSource : MatrixHandle {
  using Box = detail::GatherBox<Tile, 1, false>;
  static constexpr MatrixAccess kAccess{kDTypeOf<typename Tile::Element>,
                                        MatrixAccess::Way::kTmaLoad, Box::kBox};

  // The tile's row i is the matrix's row `indices[first + i]`, or zeros from `indices[end]` on.
  constexpr Box at(GlobalPtr<const i32> indices, int first, int end, int col = 0, int batch = 0,
                   Site site = Site::here()) const {
    return {{}, *this, indices, first, end, col, batch, site};
  }
  TILEPIPE_DEVICE void prefetch() const { isa::prefetch_tensormap(map); }
};

}  // namespace tilepipe
