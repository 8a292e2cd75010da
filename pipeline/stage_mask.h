// For groups along K: a group's first and last tiles also hold columns of its neighbours, which the
// MMA role clears before it multiplies.
//
//   auto stage = consumer.acquire();
//   keep_columns(stage, consumer.warp(), work.k_begin() - k, work.k_end() - k);
#pragma once

#include <tilepipe/pipeline/named_barriers.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {
namespace detail {

template <int Threads, class T, Layout L>
TILEPIPE_DEVICE void clear_outside(TensorView<SharedPtr<const T>, L> full, int thread, int begin,
                                   int end, Site site) {
  // The role holds the stage, so nothing else reads or writes it.
  using Tile = TensorView<SharedPtr<T>, L>;
  const Tile tile{{full.ptr.address, full.ptr.lease}};
  constexpr int kPiece = 16 / sizeof(T);
  constexpr bool kAlongK = L(0, 1) == 1;  // Else a piece is of one column.
  constexpr int kPerLine = (kAlongK ? Tile::kCols : Tile::kRows) / kPiece;
  TILEPIPE_NO_UNROLL
  for (int i = thread; i < Tile::kSize / kPiece; i += Threads) {
    const int row = kAlongK ? i / kPerLine : i % kPerLine * kPiece;
    const int col = kAlongK ? i % kPerLine * kPiece : i / kPerLine;
    const int last = kAlongK ? col + kPiece - 1 : col;
    const SharedPtr<T> piece = tile(row, col, site);
    if (last < begin || col >= end) {
      piece.store(Vector<T, kPiece>{}, site);
    } else if (col < begin || last >= end) {
      TILEPIPE_NO_UNROLL
      for (int j = 0; j < kPiece; ++j) {
        if (col + j < begin || col + j >= end) (piece + j).store(T{}, site);
      }
    }
  }
}

}  // namespace detail

// Zeroes A and B outside the columns from `begin` to before `end`, which may lie outside the tile.
// Both, since 0 * NaN is NaN. The whole role calls it, and meets on a named barrier.
template <class Ring>
TILEPIPE_DEVICE void keep_columns(const ConsumerStage<Ring>& stage, int warp, int begin, int end,
                                  Site site = Site::here()) {
  constexpr int kThreads = Ring::kConsumer.threads;
  const auto [a, b] = stage.get_tile(0, site);
  if (begin <= 0 && end >= a.kCols) return;
  const int thread = warp * kWarpThreads + isa::lane_index();
  detail::clear_outside<kThreads>(a.read_only(), thread, begin, end, site);
  detail::clear_outside<kThreads>(b.read_only(), thread, begin, end, site);
  isa::fence_proxy_async();
  isa::bar_sync(NamedBarriers::kStageMask, kThreads, site);
}

}  // namespace tilepipe
