// SM100's MMA role, dense or block-scaled as its ring's payload is. It sums A * B^T over the stages
// that it is given, and has the tensor cores release each one when they have finished with it.
//
//   TensorMemoryMma<Ring> tensor_cores(output.spare_columns());
//   auto mma = tensor_cores.into(output.producer());
//   mma.start(consumer.acquire());
//   for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire());
//   mma.finish();
//
// One whole warp makes each call, and never waits for an MMA. A has 128 rows. fp4 is a tile of u8:
// packed where both operands are fp4, and beside fp8 with a gap after every 8 bytes.
//
// Where the ring's consumer is `Paired`, two blocks make the same calls for one MMA of 256 rows.
// Each block's stage has its own rows of A, half of B's rows (the first half in the even block),
// and the scales of its own rows of A and of all of B.
#pragma once

#include <tilepipe/pipeline/sm100/detail/shared_operands.h>
#include <tilepipe/pipeline/sm100/output_stage.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {

// The columns of tensor memory that the role needs beside its accumulators. Each stage has its own,
// since PTX does not promise that a copy waits for the MMAs before it.
template <class Pipe> constexpr int scale_columns() {
  return detail::SharedOperands<Pipe>::kColumns * Pipe::num_pipeline_stages;
}

// Make one for the kernel, and call `into` for each tile of the output. `Operands` may be the
// `UnpackedOperands` of unpacking.h.
template <class Ring, class Operands = detail::SharedOperands<Ring>> class TensorMemoryMma {
  static_assert(Ring::kConsumer.threads <= kWarpThreads, "This MMA role needs a Link to one warp.");
  static constexpr int kBlocks = Ring::kPaired ? 2 : 1;

 public:
  using Stage = ConsumerStage<Ring>;
  static constexpr isa::MmaOp kOp = Operands::kOp;
  // The columns that it needs beside the accumulators.
  static constexpr int kScaleColumns = Operands::kColumns * Ring::num_pipeline_stages;

  // A block-scaled ring needs the `OutputLink`'s `spare_columns()`, and a dense one nothing.
  template <int Columns = 0>
  constexpr explicit TensorMemoryMma(SpareTensorMemory<Columns> scales = {})
      : scales_(scales.address) {
    static_assert(
        Columns >= kScaleColumns,
        "The scales need tensor memory: give the OutputLink scale_columns<Ring>() to spare.");
  }

  // False in the odd block of a pair. There the calls below only `relay`, so a kernel may as well
  // give that block a loop of its own, with no accumulators.
  TILEPIPE_DEVICE static bool issues() { return kBlocks == 1 || detail::leads_pair(); }
  // Tells the even block that this block's half of the stage is full.
  TILEPIPE_DEVICE static void relay(Stage&& stage, Site site = Site::here()) {
    // One lane speaks for the warp, so the others must have seen the stage.
    isa::sync_warp(site);
    isa::mbarrier_arrive_in_block_if(isa::lane_index() == 0, stage.full_mbar().address,
                                     isa::cluster_rank() & -2, site);
    stage.release_without_signal(site);
  }

  // An `MmaRole` for one tile, which owns that tile's accumulator.
  template <int Columns> struct Into {
    using Stage = ConsumerStage<Ring>;
    const TensorMemoryMma& mma;
    OutputMmaStage<Columns, kBlocks> accumulator;

    // `start` overwrites the accumulator, and `add` adds to it.
    TILEPIPE_DEVICE void start(Stage&& stage, StagePlace /*place*/ = {},
                               Site site = Site::here()) const {
      mma.issue(accumulator, stage, Ring::k_group_size, false, site);
    }
    TILEPIPE_DEVICE void add(Stage&& stage, StagePlace /*place*/ = {},
                             Site site = Site::here()) const {
      mma.issue(accumulator, stage, Ring::k_group_size, true, site);
    }
    // Hands the accumulator to the epilogue, which gets it when the MMAs are over.
    TILEPIPE_DEVICE void finish(Site site = Site::here()) { accumulator.release(site); }
  };
  // Takes the accumulator that `OutputLink::producer` gives.
  template <int Columns>
  TILEPIPE_DEVICE Into<Columns> into(OutputMmaStage<Columns, kBlocks>&& accumulator) const {
    return {*this, detail::move(accumulator)};
  }

  // The same calls for an accumulator that you hold.
  // `members` is for a short group: how many of its tiles were loaded.
  template <int Columns>
  TILEPIPE_DEVICE void start(const OutputMmaStage<Columns, kBlocks>& accumulator, Stage&& stage,
                             int members = Ring::k_group_size, Site site = Site::here()) const {
    issue(accumulator, stage, members, false, site);
  }
  template <int Columns>
  TILEPIPE_DEVICE void add(const OutputMmaStage<Columns, kBlocks>& accumulator, Stage&& stage,
                           int members = Ring::k_group_size, Site site = Site::here()) const {
    issue(accumulator, stage, members, true, site);
  }

 private:
  template <int Columns>
  TILEPIPE_DEVICE void issue(const OutputMmaStage<Columns, kBlocks>& accumulator, Stage& stage,
                             int members, bool accumulate, Site site) const {
    static_assert(Columns >= kOp.n,
                  "The accumulator is narrower than B has rows: widen its stages.");
    isa::require_inside(members >= 1 && members <= Ring::k_group_size,
                        "the count of members is outside the stage's group", site);
    if (!issues()) return relay(detail::move(stage), site);
    // A full stage also says that the last MMAs on its own columns are over.
    if constexpr (kScaleColumns > 0) isa::tcgen05_fence_after_thread_sync(site);
    if (isa::elect_one(site)) {
      TILEPIPE_UNROLL
      for (int j = 0; j < Ring::k_group_size; ++j) {
        const isa::TmemAddress own =
            scales_ + static_cast<int>(stage.tile_index(j)) * Operands::kColumns;
        if (j == 0 || j < members)
          Operands::issue(accumulator.address(), own, stage, j, accumulate || j > 0, site);
      }
      if constexpr (kBlocks == 2 || Ring::kSharedBy.size() > 1) {
        isa::tcgen05_commit_multicast<kBlocks>(stage.mbar().address, Ring::release_mask(), site);
      } else {
        isa::tcgen05_commit(stage.mbar().address, site);
      }
    }
    stage.release_without_signal(site);
  }

  isa::TmemAddress scales_;
};

}  // namespace tilepipe
