// How a warp's results leave by TMA: each slab passes through one of the warp's own buffers, so no
// barrier between warps is needed. The epilogues are built on it.
#pragma once

#include <tilepipe/pipeline/epilogue/outputs.h>
#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe {

// `Clips` is for groups of rows: it keeps a slab within its place's rows, where TMA would only keep
// it within the matrix.
template <class Out, Layout Slab, int Warps, int Slots, bool Clips> class SlabStore {
  using Slabs = SMemTileArray<Out, Slab, Warps * Slots>;
  using Tile = typename Slabs::Tile;

 public:
  using Sink = TmaSink<Tile>;
  using Storage = typename Slabs::Storage;

  TILEPIPE_DEVICE SlabStore(const Sink& sink, Storage& storage, int warp, Site site)
      : sink_(sink), slabs_(storage.view(site)), first_slab_(warp * Slots) {}
  SlabStore(const SlabStore&) = delete;
  SlabStore& operator=(const SlabStore&) = delete;

  // The whole warp calls it. `fill(slab)` writes the slab, whose first element goes to `to`.
  template <class Fill>
  TILEPIPE_DEVICE void send(Coord to, const OutputPlace& place, Fill fill, Site site) {
    if (Clips && to.row >= place.row_end) return;
    const Tile slab = slabs_[first_slab_ + static_cast<int>(slot_)];
    slot_ = (slot_ + 1) % Slots;
    Sink::template wait_read<Slots - 1>(site);
    isa::sync_warp(site);
    fill(slab);
    // TMA reads through the async proxy and could miss these stores.
    isa::fence_proxy_async();
    isa::sync_warp(site);
    if (Clips && (to.row < place.row_begin || to.row + Tile::kRows > place.row_end)) {
      copy_rows(slab, to, place, site);
      // An empty group, since `wait_read` counts one for each slab.
      if (isa::elect_one(site)) isa::tma_store_commit();
    } else if (isa::elect_one(site)) {
      sink_.store(slab, to.row, to.col, place.batch, site);
    }
  }
  // The buffers must outlive the stores that read them.
  TILEPIPE_DEVICE void finish(Site site) const { Sink::wait_read(site); }

 private:
  // What TMA can store has rows of whole, aligned 16-byte pieces.
  TILEPIPE_DEVICE void copy_rows(Tile slab, Coord to, const OutputPlace& place, Site site) const {
    constexpr int kPiece = 16 / sizeof(Out);
    constexpr int kPieces = Tile::kCols / kPiece;
    TILEPIPE_NO_UNROLL
    for (int i = isa::lane_index(); i < Tile::kRows * kPieces; i += kWarpThreads) {
      const Coord from{i / kPieces, i % kPieces * kPiece};
      const Coord at = to + from;
      if (!place.has_row(at.row) || at.col >= sink_.cols) continue;
      (GlobalPtr<Out>{sink_.address} +
       (place.batch * sink_.batch_stride + at.row * sink_.row_stride + at.col))
          .store(slab(from.row, from.col, site).template load<kPiece>(site), site);
    }
  }

  const Sink& sink_;
  Slabs slabs_;
  int first_slab_;
  u32 slot_ = 0;
};

}  // namespace tilepipe
