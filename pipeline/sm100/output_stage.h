// The handles that an `OutputTilePipeline` gives out. Each is the right to one accumulator in
// tensor memory, and signals the other side exactly once: when it is released or destroyed. The
// simulator reports an address that is used after that.
#pragma once

#include <tilepipe/pipeline/barrier.h>
#include <tilepipe/pipeline/registers/register_tile.h>
#include <tilepipe/pipeline/sm100/layouts.h>
#include <tilepipe/runtime/isa/tcgen05.h>

namespace tilepipe {

// A warp's 32 rows of an accumulator by `Cols` of its columns, in the form that epilogues write.
template <int Cols> struct AccumulatorSlice {
  using Chunk = RegisterTile<float, Cols>;
  static constexpr int kChunks = kWarpThreads / kWarpRows;

  Chunk chunks[kChunks];

  // Where warp `warp` of the epilogue has its 16 rows of a chunk.
  static constexpr Coord origin(int warp, int chunk) {
    return {warp * kWarpThreads + chunk * kWarpRows, 0};
  }
};

// A warp reaches only its own quarter of tensor memory's lanes, so in a role of 8 warps, warp
// `warp` has the 16 rows from 16 times this. Give it to `outputs_of` and to epilogues as the warp.
constexpr int row_warp(int warp) { return (warp & 3) * 2 + (warp >> 2); }

// Columns of tensor memory that no accumulator uses.
template <int Columns> struct SpareTensorMemory {
  isa::TmemAddress address;
};

namespace detail {

TILEPIPE_DEVICE bool leads_pair() { return (isa::block_index() & 1) == 0; }

class OutputHandle {
 public:
  OutputHandle(const OutputHandle&) = delete;  // A stage cannot be copied: move it.
  OutputHandle& operator=(const OutputHandle&) = delete;

  constexpr u32 index() const { return index_; }
  // Of lane 0 and the accumulator's first column.
  constexpr isa::TmemAddress address() const { return address_; }
  // The barrier that this side signals.
  constexpr MbarPtr mbar() const { return signal_; }

 protected:
  // After the wait for the stage.
  TILEPIPE_DEVICE OutputHandle(u32 index, isa::TmemAddress address, MbarPtr signal, Site site)
      : site_(site),
        index_(index),
        address_{address.bits, isa::Lease::open(site)},
        signal_(signal) {
    // Without this, the tensor cores' work could start before that wait has passed.
    isa::tcgen05_fence_after_thread_sync(site);
  }
  TILEPIPE_DEVICE OutputHandle(OutputHandle&& other) noexcept
      : held_(other.held_),
        site_(other.site_),
        index_(other.index_),
        address_(other.address_),
        signal_(other.signal_) {
    other.held_ = false;
  }
  ~OutputHandle() = default;

  TILEPIPE_DEVICE void end(Site site) {
    isa::require(held_, "the stage has already been released or moved from", site);
    held_ = false;
    address_.lease.close(site);
  }

  bool held_ = true;
  Site site_;  // Of the acquire.

 private:
  u32 index_;
  isa::TmemAddress address_;
  MbarPtr signal_;
};

}  // namespace detail

// An empty accumulator of `Columns` columns, held by the whole MMA warp: in a pair, by that of each
// block.
template <int Columns, int CtaGroup = 1> class OutputMmaStage : public detail::OutputHandle {
 public:
  TILEPIPE_DEVICE OutputMmaStage(u32 index, isa::TmemAddress address, MbarPtr full, Site site)
      : OutputHandle(index, address, full, site) {}
  OutputMmaStage(OutputMmaStage&&) noexcept = default;
  TILEPIPE_DEVICE ~OutputMmaStage() {
    if (held_) release(site_);
  }

  // The epilogue gets it when the MMAs that the warp's elected thread has issued are over.
  TILEPIPE_DEVICE void release(Site site = Site::here()) {
    end(site);
    if constexpr (CtaGroup == 1) {
      if (isa::elect_one(site)) isa::tcgen05_commit(mbar().address, site);
    } else if (detail::leads_pair() && isa::elect_one(site)) {
      isa::tcgen05_commit_multicast<2>(mbar().address, static_cast<u16>(3 << isa::cluster_rank()),
                                       site);
    }
  }
};

// A finished accumulator, held by each of the epilogue's threads.
template <int Columns, int CtaGroup = 1> class OutputEpilogueStage : public detail::OutputHandle {
 public:
  TILEPIPE_DEVICE OutputEpilogueStage(u32 index, isa::TmemAddress address, MbarPtr empty, Site site)
      : OutputHandle(index, address, empty, site), quarter_(isa::warp_index(site) & 3) {}
  OutputEpilogueStage(OutputEpilogueStage&&) noexcept = default;
  TILEPIPE_DEVICE ~OutputEpilogueStage() {
    if (held_) release(site_);
  }

  // This warp's rows of an accumulator of 128, from `first_col`.
  template <int Cols>
  TILEPIPE_DEVICE AccumulatorSlice<Cols> load(int first_col, Site site = Site::here()) const {
    AccumulatorSlice<Cols> slice;
    TILEPIPE_UNROLL
    for (int chunk = 0; chunk < slice.kChunks; ++chunk)
      slice.chunks[chunk] = load_chunk<Cols>(chunk, first_col, site);
    return slice;
  }

  // The upper or the lower 16 of those rows.
  template <int Cols>
  TILEPIPE_DEVICE RegisterTile<float, Cols> load_chunk(int chunk, int first_col,
                                                       Site site = Site::here()) const {
    static_assert(Cols <= 64 && Cols <= Columns && (Cols & (Cols - 1)) == 0,
                  "A slice is 8, 16, 32 or 64 columns, and no wider than its accumulator.");
    isa::require_inside(first_col >= 0 && first_col + Cols <= Columns && chunk >= 0 &&
                            chunk < AccumulatorSlice<Cols>::kChunks,
                        "the slice is outside its accumulator", site);
    constexpr Layout kAccumulator = tmem_accumulator_layout(kTmemLanes, Columns);
    const int offset =
        offset_in<kAccumulator>(AccumulatorSlice<Cols>::origin(quarter_, chunk).row, first_col);
    const auto words =
        isa::tcgen05_ld<isa::TmemShape::k16x256b, Cols / 2>(address() + offset, site);
    RegisterTile<float, Cols> values;
    TILEPIPE_UNROLL
    for (int i = 0; i < Cols / 2; ++i) values[{i, site}] = bit_cast<float>(words[i]);
    return values;
  }

  // For an epilogue of 8 warps: this warp's 16 rows, which are those that warp `row_warp(warp)` of
  // two of Hopper's warpgroups would hold. `warp` is its index in the role.
  template <int Cols>
  TILEPIPE_DEVICE void load_rows(RegisterTile<float, Cols>& rows, int warp,
                                 Site site = Site::here()) const {
    constexpr int kPiece = detail::gcd(Cols, 64);
    TILEPIPE_UNROLL
    for (int col = 0; col < Cols; col += kPiece) {
      const auto piece = load_chunk<kPiece>(warp >> 2, col, site);
      TILEPIPE_UNROLL
      for (int i = 0; i < kPiece / 2; ++i) rows[{col / 2 + i, site}] = piece.get(i);
    }
  }

  // Call it after the last load, so that the next MMAs need not wait for the stores.
  TILEPIPE_DEVICE void release(Site site = Site::here()) {
    end(site);
    // Having the values in registers does not make their columns safe to overwrite.
    isa::tcgen05_wait_ld(site);
    isa::tcgen05_fence_before_thread_sync(site);
    if constexpr (CtaGroup == 1) {
      mbar()->arrive(site);
    } else {
      // The even block waits for both epilogues. One lane arrives for its warp.
      isa::sync_warp(site);
      if (isa::lane_index() == 0)
        mbar()->arrive_cluster(isa::cluster_rank() & -2, kWarpThreads, site);
    }
  }
  // Another name for `release`.
  TILEPIPE_DEVICE void arrive(Site site = Site::here()) { release(site); }

 private:
  int quarter_;  // Of the lanes, which is all that this warp can reach.
};

}  // namespace tilepipe
