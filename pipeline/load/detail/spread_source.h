// Packed fp4 in global memory, as the source of a tile with a gap of 8 bytes after every 8, which
// is how SM100 multiplies it with fp8.
//
// The matrix is bound as bytes, and the tile's columns count elements.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe::detail {

// TMA spreads this many elements of a row at once, and only from rows of a multiple of it.
inline constexpr int kSpreadElements = 128;

// Its tensor map has `spread_nibbles`.
template <class Tile> struct TmaSpreadSource : TmaSource<Tile> {
  static_assert(TmaSource<Tile>::kAccess.box.cols == kSpreadElements);

  struct Box : TmaSource<Tile>::Box {
    static constexpr int kTmaBytes = Tile::kSize / 2;
  };

  constexpr Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {TmaSource<Tile>::at(row, col, batch, site)};
  }
};

// At any strides and any length of row, by the producer's threads.
template <class Tile> struct StridedSpreadSource : GlobalMatrix<const u8> {
  struct Box {
    static constexpr int kTmaBytes = 0;
    static constexpr Multicast kMulticast{};

    const GlobalMatrix<const u8>& matrix;
    Coord origin;
    int batch;
    Site site;

    constexpr void start_tma(Tile /*tile*/, MbarPtr /*full*/, int /*rank*/) const {}
    template <int Threads> TILEPIPE_DEVICE void copy_by_threads(Tile tile, int thread) const {
      TILEPIPE_NO_UNROLL
      for (int index = 16 * thread; index < Tile::kSize; index += 16 * Threads) {
        const Coord to{index / Tile::kCols, index % Tile::kCols};
        const Coord from = origin + to;
        tile(to.row, to.col, site).store(matrix.load<8>(from.row, from.col / 2, batch, site), site);
      }
    }
  };

  constexpr Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {*this, {row, col}, batch, site};
  }
};

}  // namespace tilepipe::detail
