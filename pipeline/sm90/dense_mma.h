// The MMA role of a plain product: it sums A * B^T over the stages that it is given, and releases
// each one when the tensor cores have finished with it.
//
//   DenseMma mma(consumer);
//   mma.start(consumer.acquire());
//   for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire());
//   epilogue.write(mma.finish(), origin);
//
// The payload is A and then one or more tiles of B of one shape, each with its own sum.
#pragma once

#include <tilepipe/pipeline/schedule/work.h>
#include <tilepipe/pipeline/sm90/mma.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {

// The warpgroups of the ring's consumer split A's rows between them.
template <class Ring> class DenseMma {
  using Payload = typename Ring::PayloadType;
  static constexpr int kProducts = Payload::kTiles - 1;
  static constexpr int kThreads = Ring::kConsumer.threads;
  static_assert(kThreads % kWarpgroupThreads == 0,
                "An MMA role needs whole warpgroups: give its role a multiple of 128 threads, and "
                "take a bare pipeline's view with consumer(role).");
  static_assert(Ring::num_group_stages >= 2, "An MMA role holds two stages: give it at least 2.");
  static constexpr int kRows = Payload::template Tile<0>::kRows / (kThreads / kWarpgroupThreads);

 public:
  using Stage = ConsumerStage<Ring>;
  using Result = WarpgroupTile<SumOf<typename Payload::template Tile<0>::Element>, kRows,
                               Payload::template Tile<1>::kRows>;

  TILEPIPE_DEVICE explicit DenseMma(InputConsumer<Ring> consumer)
      : running_(consumer.none()), a_(consumer, consumer.warp() >> 2), b_(consumer) {}

  // Begins a sum. `members` is for a short group: how many of its tiles were loaded.
  TILEPIPE_DEVICE void start(Stage&& stage, int members = Ring::k_group_size,
                             Site site = Site::here()) {
    for_each_chunk([](auto& chunk) { isa::wgmma_fence_also(chunk.registers); });
    issue(stage, members, false, site);
    running_.adopt(stage);
  }

  // The same, but if `resumes`, the sum goes on from what `result` holds.
  TILEPIPE_DEVICE void resume(Stage&& stage, bool resumes, Site site = Site::here()) {
    for_each_chunk([](auto& chunk) { isa::wgmma_fence_also(chunk.registers); });
    issue(stage, Ring::k_group_size, resumes, site);
    running_.adopt(stage);
  }

  // Issues this stage's MMAs before it waits for the last one's, so the tensor cores stay busy.
  TILEPIPE_DEVICE void add(Stage&& stage, int members = Ring::k_group_size,
                           Site site = Site::here()) {
    issue(stage, members, true, site);
    mma_wait<1>(site);
    running_.release_converged(site);
    running_.adopt(stage);
  }

  // The calls of `MmaRole`. This role has no use for the place.
  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace /*place*/, Site site = Site::here()) {
    start(detail::move(stage), Ring::k_group_size, site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace /*place*/, Site site = Site::here()) {
    add(detail::move(stage), Ring::k_group_size, site);
  }

  // Ends the sum, and gives the product with the first B.
  TILEPIPE_DEVICE Result& finish(Site site = Site::here()) {
    mma_wait<0>(site);
    running_.release_converged(site);
    for_each_chunk([](auto& chunk) { isa::pin(chunk.registers); });
    return accumulator_[0];
  }
  // After `finish`, the product with B number `index`.
  constexpr Result& result(int index = 0) { return accumulator_[index]; }

 private:
  template <class F> TILEPIPE_DEVICE void for_each_chunk(F visit) {
    TILEPIPE_UNROLL
    for (Result& accumulator : accumulator_) {
      TILEPIPE_UNROLL
      for (auto& chunk : accumulator.chunks) visit(chunk);
    }
  }

  TILEPIPE_DEVICE void issue(const Stage& stage, int members, bool accumulate, Site site) {
    isa::require_inside(members >= 1 && members <= Ring::k_group_size,
                        "the count of members is outside the stage's group", site);
    isa::wgmma_fence(site);
    TILEPIPE_UNROLL
    for (int j = 0; j < Ring::k_group_size; ++j) {
      if (j == 0 || j < members) {
        issue_member(detail::IndicesBelow<kProducts>{}, stage, j, accumulate || j > 0, site);
      }
    }
    mma_commit(site);
  }

  template <int I> TILEPIPE_DEVICE auto b_operand(const Stage& stage, int j, Site site) const {
    if constexpr (I == 1) {
      return b_(stage, j, site);
    } else {
      return mma_operand(stage.template tile<I>(j, site));
    }
  }

  template <int... B>
  TILEPIPE_DEVICE void issue_member(detail::Indices<B...> /*products*/, const Stage& stage, int j,
                                    bool accumulate, Site site) {
    const auto a = a_(stage, j, site);
    TILEPIPE_UNROLL
    for (int i = 0; i < Result::kChunks; ++i) {
      (mma_async(accumulator_[B].chunks[i], a.template rows<kWarpgroupRows>(i),
                 b_operand<B + 1>(stage, j, site), accumulate, site),
       ...);
    }
  }

  Result accumulator_[kProducts];
  Stage running_;  // Its MMAs may still be reading it.
  StageOperands<Ring, 0, kRows> a_;
  StageOperands<Ring, 1> b_;
};

}  // namespace tilepipe
