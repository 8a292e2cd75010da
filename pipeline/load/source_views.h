// Sources (see concepts.h) for matrices that are not stored as the tile reads.
//
//   struct Params { TransposedSource<TmaSource<StoredTile>> a; };  // A is stored as [K, M].
//   producer.acquire().load(p.a.at(row, k));
#pragma once

#include <tilepipe/pipeline/concepts.h>
#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe {

// For an operand stored as [K, rows]. `Stored` is the source of the tile's `transposed()` view, and
// is bound to the matrix as it is stored. Tensor cores read such tiles of 16-bit types.
template <class Stored> struct TransposedSource : Stored {
  struct Box : Stored::Box {
    template <class Target>
    TILEPIPE_DEVICE void start_tma(Target tile, MbarPtr full, int rank) const {
      Stored::Box::start_tma(tile.transposed(), full, rank);
    }
  };

  // The row and the column are the operand's, not those of the stored matrix.
  constexpr Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {Stored::at(col, row, batch, site)};
  }
};

// For gate and up weights stored one after the other: a tile's two halves are the same rows of the
// matrix's two halves. `Half` is the source of half a tile.
template <class Half> struct HalvesSource : Half {
  struct Box {
    static constexpr int kTmaBytes = 2 * Half::Box::kTmaBytes;
    static constexpr bool kAsync = detail::AsyncBox<typename Half::Box>;
    static constexpr Multicast kMulticast = Half::Box::kMulticast;

    typename Half::Box first;
    typename Half::Box second;
    Site site;

    template <class Target>
    TILEPIPE_DEVICE void start_tma(Target tile, MbarPtr full, int rank) const {
      first.start_tma(half_of(tile, 0), full, rank);
      second.start_tma(half_of(tile, 1), full, rank);
    }
    template <int Threads, class Target>
    TILEPIPE_DEVICE void copy_by_threads(Target tile, int thread) const {
      first.template copy_by_threads<Threads>(half_of(tile, 0), thread);
      second.template copy_by_threads<Threads>(half_of(tile, 1), thread);
    }
    template <class Target> static constexpr auto half_of(Target tile, int which) {
      return tile.template tile<Target::kRows / 2, Target::kCols>(which, 0);
    }
  };

  // `row` counts the rows of both halves before the tile.
  constexpr Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {Half::at(row >> 1, col, batch, site),
            Half::at((row >> 1) + (this->rows >> 1), col, batch, site), site};
  }
};

// The type of a tile's upper half, which is the tile of a `HalvesSource`'s `Half`.
template <class Tile>
using HalfOf = decltype(Tile{}.template tile<Tile::kRows / 2, Tile::kCols>(0, 0));

}  // namespace tilepipe
