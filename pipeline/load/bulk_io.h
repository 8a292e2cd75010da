// Runs of adjacent elements, which TMA copies with no tensor map and at any length.
//
//   using Chunk = SMemTile<float, Layout::row_major(1, 4096)>;
//   struct Params { BulkSource<Chunk> x; BulkSink<Chunk> y; };
//   producer.acquire().load(p.x.at(row, col));
//
// A run is as many elements of one row as the tile has, from a multiple of 16 bytes, and lies in
// the tile in the order of its addresses. Nothing clips it: it must be inside the matrix.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/runtime/isa/bulk.h>

namespace tilepipe {
namespace detail {

template <class Tile, class T> struct BulkMatrix : GlobalMatrix<T> {
  static constexpr u32 kBytes = Tile::kSize * sizeof(T);
  static_assert(Tile::kLayout.swizzle.bits == 0 && Tile::kLayout.cosize() == Tile::kSize &&
                    kBytes % 16 == 0,
                "A bulk copy takes a tile with no swizzle and no gap, of a multiple of 16 bytes.");
  static constexpr MatrixAccess kAccess{kDTypeOf<T>, MatrixAccess::Way::kBulk};

 protected:
  TILEPIPE_DEVICE GlobalPtr<T> run_at(int row, int col, int batch, Site site) const {
    isa::require_inside(this->contains(row, col) && this->contains(row, col + Tile::kSize - 1) &&
                            batch >= 0 && batch < this->batches,
                        "a bulk copy is not inside its matrix", site);
    return (*this)(row, col, batch);
  }
};

template <class Given, class Declared> constexpr void check_same_run() {
  static_assert(kSame<typename Given::ReadOnly, typename Declared::ReadOnly>,
                "This matrix was declared for another tile: give both the same tile type.");
}

}  // namespace detail

// Fills a stage's tile with one run.
template <class Tile> struct BulkSource : detail::BulkMatrix<Tile, const typename Tile::Element> {
  struct Box : detail::WholeTileBox<Tile> {
    GlobalPtr<const typename Tile::Element> from;
    Site site;

    template <class Target>
    TILEPIPE_DEVICE void start_tma(Target tile, MbarPtr full, int /*rank*/ = 0) const {
      detail::check_same_run<Target, Tile>();
      isa::bulk_load(tile.ptr, from, BulkSource::kBytes, full.address, site);
    }
  };

  TILEPIPE_DEVICE Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {{}, this->run_at(row, col, batch, site), site};
  }
};

// Stores a tile as one run, as `TmaSink` stores a box.
template <class Tile> struct BulkSink : detail::BulkMatrix<Tile, typename Tile::Element> {
  template <class Source>
  TILEPIPE_DEVICE void store(Source tile, int row, int col, int batch = 0,
                             Site site = Site::here()) const {
    reduce<isa::TmaReduce::kNone>(tile, row, col, batch, site);
  }
  template <isa::TmaReduce Op = isa::TmaReduce::kAdd, class Source>
  TILEPIPE_DEVICE void reduce(Source tile, int row, int col, int batch = 0,
                              Site site = Site::here()) const {
    detail::check_same_run<Source, Tile>();
    detail::check_reduction<Op, typename Tile::Element>();
    isa::bulk_store<Op>(this->run_at(row, col, batch, site), tile.ptr, BulkSink::kBytes, site);
    isa::tma_store_commit();
  }
  // As `TmaSink`'s. A thread's stores count together, to whichever sinks.
  template <int Pending = 0> TILEPIPE_DEVICE static void wait_read(Site site = Site::here()) {
    isa::tma_store_wait_read<Pending>(site);
  }
  template <int Pending = 0> TILEPIPE_DEVICE static void wait_written(Site site = Site::here()) {
    isa::tma_store_wait<Pending>(site);
  }
};

}  // namespace tilepipe
