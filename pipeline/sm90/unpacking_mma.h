// The MMA role for microscaled weights on Hopper, whose tensor cores cannot scale. Only an MMA's
// first operand can come from registers, so the operands are swapped: it sums weights * tokens^T.
//
//   UnpackingMma<Ring, Weights> mma(consumer);
//   mma.start(consumer.acquire());
//   for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire());
//   epilogue.write(outputs_of<OutputForm::kTransposed>(mma.finish(), place, consumer.warp()));
//
// `Weights` is a form from micro_weights.h. The payload's first tile holds the tokens, in bf16.
#pragma once

#include <tilepipe/pipeline/register_math.h>
#include <tilepipe/pipeline/schedule/work.h>
#include <tilepipe/pipeline/sm90/micro_weights.h>
#include <tilepipe/pipeline/sm90/mma.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {

// The warpgroups of the ring's consumer split the weights' rows between them.
template <class Ring, class Weights> class UnpackingMma {
  using Tokens = typename Ring::PayloadType::template Tile<0>;
  static constexpr int kThreads = Ring::kConsumer.threads;
  static_assert(kThreads % kWarpgroupThreads == 0,
                "An MMA role needs a Link to whole warpgroups: give it a multiple of 128 threads.");
  static_assert(Ring::num_group_stages >= 2, "An MMA role holds two stages: give it at least 2.");
  static_assert(Tokens::kCols == kWeightStageCols, "A stage of tokens has 128 columns.");

 public:
  using Stage = ConsumerStage<Ring>;
  using Result =
      WarpgroupTile<float, Weights::kRows / (kThreads / kWarpgroupThreads), Tokens::kRows>;

  TILEPIPE_DEVICE explicit UnpackingMma(InputConsumer<Ring> consumer)
      : running_(consumer.none()), warp_(consumer.warp()) {}

  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace /*place*/ = {}, Site site = Site::here()) {
    TILEPIPE_UNROLL
    for (auto& chunk : accumulator_.chunks) isa::wgmma_fence_also(chunk.registers);
    issue(stage, true, site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace /*place*/ = {}, Site site = Site::here()) {
    issue(stage, false, site);
  }

  TILEPIPE_DEVICE Result& finish(Site site = Site::here()) {
    mma_wait<0>(site);
    running_.release_after_use(site);
    TILEPIPE_UNROLL
    for (auto& chunk : accumulator_.chunks) {
      isa::pin(chunk.registers);
      if constexpr (detail::has_mantissa_scales(Weights::kFormat))
        map(
            chunk, [](float x, Coord /*at*/) { return isa::mul_rn(x, detail::kNvFp4Shortfall); },
            site);
    }
    return accumulator_;
  }

 private:
  // Two operands take turns: the tensor cores read one while the threads unpack the other.
  TILEPIPE_DEVICE void issue(Stage& stage, bool first, Site site) {
    const auto tokens = mma_operand(stage.template tile<0>(0, site));
    TILEPIPE_UNROLL
    for (int turn = 0; turn < kWeightStageCols / kUnpackedCols * Result::kChunks; ++turn) {
      const int chunk = turn % Result::kChunks;
      const int part = turn / Result::kChunks;
      UnpackedWeights& operand = operands_[turn % 2];
      Weights::unpack(operand, stage, Result::origin(warp_, chunk).row, part * kUnpackedCols, site);
      mma_fence(operand, site);
      mma_async(accumulator_.chunks[chunk], operand, tokens.template columns<kUnpackedCols>(part),
                !first || part > 0, site);
      mma_commit(site);
      mma_wait<1>(site);
      if (turn == 0 && !first) running_.release_after_use(site);
    }
    running_.adopt(stage);
  }

  Result accumulator_;
  UnpackedWeights operands_[2];
  Stage running_;  // Its MMAs may still be reading its tokens.
  int warp_;
};

}  // namespace tilepipe
