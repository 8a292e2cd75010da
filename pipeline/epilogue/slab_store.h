// How a warp's results leave by TMA: each slab passes through one of the warp's own buffers, so no
// barrier between warps is needed. The epilogues are built on it.
#pragma once

#include <tilepipe/pipeline/epilogue/outputs.h>
#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe {

// `Clips` is for groups of rows: it keeps a slab within its place's rows, where TMA would only keep
// it within the matrix. `Ragged` is for a matrix whose rows are no multiple of 16 bytes, or are not
// that far apart: the warp copies the slabs that TMA cannot store.
template <class Out, Layout Slab, int Warps, int Slots, bool Clips, bool Ragged = false>
class SlabStore {
  using Slabs = SMemTileArray<Out, Slab, Warps * Slots>;
  using Tile = typename Slabs::Tile;

 public:
  using Sink = detail::Select<Ragged, RaggedSink<Tile>, TmaSink<Tile>>;
  using Storage = typename Slabs::Storage;

  TILEPIPE_DEVICE SlabStore(const Sink& sink, Storage& storage, int warp, Site site)
      : sink_(sink), slabs_(storage.view(site)), first_slab_(warp * Slots) {}
  SlabStore(const SlabStore&) = delete;
  SlabStore& operator=(const SlabStore&) = delete;

  // The whole warp calls it. `fill(slab)` writes the slab, whose first element goes to `to`. A tile
  // that ends inside the slab has fewer `cols`.
  template <class Fill>
  TILEPIPE_DEVICE void send(Coord to, const OutputPlace& place, Fill fill, Site site,
                            int cols = Tile::kCols) {
    if (Clips && to.row >= place.row_end) return;
    const Tile slab = slabs_[first_slab_ + static_cast<int>(slot_)];
    slot_ = (slot_ + 1) % Slots;
    Sink::template wait_read<Slots - 1>(site);
    isa::sync_warp(site);
    fill(slab);
    const bool by_tma = cols == Tile::kCols && (!Clips || has_rows(to, place)) &&
                        (!Ragged || to.col + cols <= sink_.tma_cols);
    // TMA reads through the async proxy and could miss these stores.
    if (by_tma) isa::fence_proxy_async();
    isa::sync_warp(site);
    if (by_tma) {
      if (isa::elect_one(site)) sink_.store(slab, to.row, to.col, place.batch, site);
      return;
    }
    if (Ragged && cols == Tile::kCols && has_rows(to, place) &&
        is_inside(to + Coord{Tile::kRows - 1, cols - 1})) {
      copy_whole(slab, to, place.batch, site);
    } else {
      copy_part(slab, to, cols, place, site);
    }
    // An empty group, since `wait_read` counts one for each slab.
    if (isa::elect_one(site)) isa::tma_store_commit();
  }
  // The buffers must outlive the stores that read them.
  TILEPIPE_DEVICE void finish(Site site) const { Sink::wait_read(site); }

 private:
  static constexpr bool has_rows(Coord to, const OutputPlace& place) {
    return to.row >= place.row_begin && to.row + Tile::kRows <= place.row_end;
  }
  constexpr bool is_inside(Coord at) const { return at.row < sink_.rows && at.col < sink_.cols; }
  constexpr GlobalPtr<Out> address_of(Coord at, int batch) const {
    return GlobalPtr<Out>{sink_.address} +
           (batch * sink_.batch_stride + at.row * sink_.row_stride + at.col);
  }

  // Neighbouring lanes store neighbouring elements, so a store fills its sectors at any alignment.
  TILEPIPE_DEVICE void copy_whole(Tile slab, Coord to, int batch, Site site) const {
    constexpr int kAbreast = min_of(Tile::kCols, kWarpThreads);
    constexpr int kPerRow = Tile::kCols / kAbreast;
    constexpr int kDown = kWarpThreads / kAbreast;
    constexpr int kInFlight = 4;
    const Coord own{isa::lane_index() / kAbreast, isa::lane_index() % kAbreast};
    GlobalPtr<Out> row = address_of(to + own, batch);
    TILEPIPE_UNROLL
    for (int first = 0; first < Tile::kSize / kWarpThreads; first += kInFlight) {
      Out values[kInFlight];
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Coord from = own + Coord{(first + i) / kPerRow * kDown, i % kPerRow * kAbreast};
        values[i] = slab(from.row, from.col, site).load(site);
      }
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        (row + i % kPerRow * kAbreast).store(values[i], site);
        if (i % kPerRow + 1 < kPerRow) continue;
        row = row + kDown * sink_.row_stride;
        // Without the pin, the compiler keeps every row's offset in registers.
        isa::pin(row.address);
      }
    }
  }

  // What TMA can store has rows of whole, aligned 16-byte pieces.
  TILEPIPE_DEVICE void copy_part(Tile slab, Coord to, int cols, const OutputPlace& place,
                                 Site site) const {
    constexpr int kPiece = Ragged ? 1 : 16 / sizeof(Out);
    const int pieces = cols / kPiece;
    if (!is_inside(to)) return;
    TILEPIPE_NO_UNROLL
    for (int i = isa::lane_index(); i < Tile::kRows * pieces; i += kWarpThreads) {
      const int row = i / pieces;
      const Coord from{row, (i - row * pieces) * kPiece};
      const Coord at = to + from;
      if (!place.has_row(at.row) || !is_inside(at)) continue;
      address_of(at, place.batch)
          .store(slab(from.row, from.col, site).template load<kPiece>(site), site);
    }
  }

  const Sink& sink_;
  Slabs slabs_;
  int first_slab_;
  u32 slot_ = 0;
};

}  // namespace tilepipe
