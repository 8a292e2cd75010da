// A persistent walk over the tiles of an output, in an order that suits the L2 cache.
//
//   using Tiles = PersistentTiles<128, 256, ClusterShape{2, 1}>;
//   for (auto tile : Tiles(p.schedule)) { const Coord origin = tile.origin(); ... }
//
// The host makes the schedule with `Tiles::over(m, n)`. Every role walks the same tiles. For
// batches, groups and slices of K, see work.h.
#pragma once

#include <tilepipe/pipeline/cluster.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {
namespace detail {

// A GPU divides unsigned numbers in fewer instructions.
constexpr int quotient(int a, int b) {
  return static_cast<int>(static_cast<u32>(a) / static_cast<u32>(b));
}

}  // namespace detail

// Tiles go in bands of rows, column by column, odd bands from right to left. So the tiles in work
// at one time cover a near-square block of the output, and share their operands in L2.
struct TileSchedule {
  static constexpr int kBandRows = 2048;  // Of the output, in a band.

  // All in units of one cluster's tiles.
  int tiles_m = 0;
  int tiles_n = 0;
  int band = 1;

  // For an m x n output, where each block of the cluster has a tile of size `tile`.
  static constexpr TileSchedule over(int m, int n, Coord tile, ClusterShape cluster,
                                     int band_rows = kBandRows) {
    const int rows = tile.row * cluster.m;
    const int tiles_m = ceil_div(m, rows);
    return {tiles_m, ceil_div(n, tile.col * cluster.n),
            max_of(1, min_of(tiles_m, band_rows / rows))};
  }
  // The tiles of a cluster that cover the output.
  constexpr int count() const { return tiles_m * tiles_n; }

  // The row and the column, in those tiles, of the one that comes at `index`.
  constexpr Coord place(int index) const {
    const int which = detail::quotient(index, band * tiles_n);
    const int within = index - which * band * tiles_n;
    const int height = min_of(band, tiles_m - which * band);
    const int column = detail::quotient(within, height);
    return {which * band + within - column * height,
            (which & 1) != 0 ? tiles_n - 1 - column : column};
  }
};

// The range of this block's tiles. A grid of any number of whole clusters covers the output.
template <int TileM, int TileN, ClusterShape Cluster = ClusterShape{}> class PersistentTiles {
 public:
  class Tile {
   public:
    // The first row and column of this block's tile. In a cluster it may lie past the edge.
    TILEPIPE_DEVICE Coord origin() const {
      const int rank = Cluster.rank_of_block(isa::block_index());
      const Coord place = schedule_->place(index_);
      return {(place.row * Cluster.m + Cluster.along_m().position(rank)) * TileM,
              (place.col * Cluster.n + Cluster.along_n().position(rank)) * TileN};
    }

    // It is its own iterator.
    constexpr Tile operator*() const { return *this; }
    TILEPIPE_DEVICE void operator++() { index_ += clusters(isa::block_count()); }
    constexpr bool operator!=(int end) const { return index_ < end; }

   private:
    friend PersistentTiles;
    constexpr Tile(const TileSchedule* schedule, int index) : schedule_(schedule), index_(index) {}

    const TileSchedule* schedule_;
    int index_;
  };

  // The schedule of an m x n output, for the kernel's `Params`.
  static constexpr TileSchedule over(int m, int n, int band_rows = TileSchedule::kBandRows) {
    return TileSchedule::over(m, n, {TileM, TileN}, Cluster, band_rows);
  }

  // It keeps a pointer to `schedule`.
  constexpr explicit PersistentTiles(const TileSchedule& schedule) : schedule_(&schedule) {}
  TILEPIPE_DEVICE Tile begin() const { return begin_of(isa::block_index()); }
  // The first tile of the cluster that has this block, as this block's place in it would see it.
  TILEPIPE_DEVICE Tile begin_of(int block) const { return {schedule_, clusters(block)}; }
  constexpr int end() const { return schedule_->count(); }

 private:
  static constexpr int clusters(int blocks) { return detail::quotient(blocks, Cluster.size()); }

  const TileSchedule* schedule_;
};

}  // namespace tilepipe
