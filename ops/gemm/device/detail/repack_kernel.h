// Copies a part of matrices of any strides to ones whose rows are padded to 16 bytes. A block takes
// a tile.
#pragma once

#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/load/tile_copy.h>
#include <tilepipe/pipeline/schedule/scheduler.h>

namespace tilepipe::detail {

struct RepackParams {
  MatrixHandle from;
  MatrixHandle to;
  Coord origin;  // Of `to` in `from`.
  Coord tiles;
  bool has_padding;  // Of groups, which is copied too and may never have been written.
};

// Long runs along whichever dimension is adjacent in the source.
constexpr Coord repack_tile(int element_bytes, bool transposes) {
  return transposes ? Coord{512 / element_bytes, 128 / element_bytes}
                    : Coord{32, 512 / element_bytes};
}

// `T` is an integer as wide as the elements. With `Transposes`, the source's rows are adjacent.
template <class T, bool Transposes> struct RepackKernel {
  static constexpr Coord kTile = repack_tile(sizeof(T), Transposes);
  static constexpr BlockShape kShape{.threads = 128, .overlaps_previous = true};
  using Copy = TileCopy<T, kTile.row, kTile.col, kShape.threads>;

  using Params = RepackParams;
  struct Smem {};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const int line = quotient(isa::block_index(), p.tiles.col);
    const int batch = quotient(line, p.tiles.row);
    const Coord origin{(line - batch * p.tiles.row) * kTile.row,
                       (isa::block_index() - line * p.tiles.col) * kTile.col};
    GlobalMatrix<const T> from{p.from};
    // Known strides take the multiplications out of the addresses.
    if constexpr (Transposes) from.row_stride = 1;
    const auto store = [&](Coord in_tile, typename Copy::Piece piece) {
      const auto [row, col] = origin + in_tile;
      // Less than the workspace, so it fits an int.
      const int offset = (batch * p.to.rows + row) * static_cast<int>(p.to.row_stride) + col;
      if (row < p.to.rows && col < p.to.cols)
        (GlobalPtr<T>{p.to.address} + offset).template as<u32>().store(piece);
    };
    if (p.has_padding) isa::allow_unwritten_loads();
    wait_for_previous_kernel();
    if constexpr (Transposes) {
      Copy{from, p.origin + origin, batch}.run_transposing(isa::thread_index(), store);
    } else {
      Copy{from, p.origin + origin, batch}.run_along_rows(isa::thread_index(), store);
    }
  }
};

}  // namespace tilepipe::detail
