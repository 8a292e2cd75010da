// The contracts of the parts that a kernel is put together from.
//
//   static_assert(TileSource<MySource, ATile>);
//   static_assert(MmaRole<MyMma<Ring>>);
//
// `EpilogueStep` is in epilogue/steps.h.
#pragma once

#include <tilepipe/pipeline/barrier.h>
#include <tilepipe/pipeline/cluster.h>

namespace tilepipe {

// Which part of the operands a stage holds.
struct StagePlace {
  Coord origin;
  int k = 0;       // Its first column.
  Coord end = {};  // M and N.
  int k_end = 0;   // K.
};

// What fills one tile of a stage: a place in a matrix, and the way to copy it.
//   kTmaBytes    the bytes that `start_tma` brings to the stage's barrier, or 0
//   kMulticast   the blocks that share those bytes
//   site         where the kernel asked for it
// A stage that TMA does not fill alone also calls `copy_by_threads<Threads>(tile, thread)`. If that
// only starts `cp.async` copies, the box has `kAsync = true`.
template <class Box, class Tile>
concept TileBox = requires(const Box& box, Tile tile, MbarPtr full, int cluster_rank) {
  Box::kTmaBytes > 0;
  Multicast{Box::kMulticast};
  Site{box.site};
  box.start_tma(tile, full, cluster_rank);
};

namespace detail {
template <class Box>
concept AsyncBox = Box::kAsync;
}  // namespace detail

// A matrix in a kernel's `Params`, which gives out boxes and can fetch its tensor map early.
template <class Source, class Tile>
concept TileSource = requires(const Source& source, int row, int col) {
  { source.at(row, col) } -> TileBox<Tile>;
  source.prefetch();
};

// Sums a product over stages, and releases each when the tensor cores have read it. `start` begins
// a sum and `add` continues it. `finish` gives the accumulator, or on SM100 hands it to the
// epilogue.
template <class Mma>
concept MmaRole = requires(Mma& mma, typename Mma::Stage& stage, StagePlace place) {
  mma.start(detail::move(stage), place);
  mma.add(detail::move(stage), place);
  mma.finish();
};

}  // namespace tilepipe
