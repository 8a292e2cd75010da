// The MMA role for quantised weights on Hopper, whose tensor cores cannot scale. Only an MMA's
// first operand can come from registers, so the operands are swapped: it sums weights * tokens^T.
//
//   UnpackingMma<Ring, Weights> mma(consumer);
//   mma.start(consumer.acquire(), work.stage(0));
//   for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire(), work.stage(k));
//   epilogue.write(outputs_of<OutputForm::kTransposed>(mma.finish(), place, consumer.warp()));
//
// `Weights` is a form from micro_weights.h or affine_weights.h. The payload's first tile holds the
// tokens, in bf16, or for affine weights also in f16.
// A stage's place, whose origin is (token, row of the weights), matters only to a form whose tile
// of scales covers more than the stage.
#pragma once

#include <tilepipe/pipeline/registers/register_math.h>
#include <tilepipe/pipeline/schedule/work.h>
#include <tilepipe/pipeline/sm90/micro_weights.h>
#include <tilepipe/pipeline/sm90/mma.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {
namespace detail {

// For a form that has only a static `unpack`.
template <class Weights> struct StaticReader {
  int row = 0;
  int first_row = 0;

  template <class Stage>
  TILEPIPE_DEVICE void unpack(UnpackedWeights& out, const Stage& stage, int /*first_col*/, int col,
                              Site site) const {
    Weights::unpack(out, stage, row, col, site);
  }
};

template <class Weights> constexpr auto reader_of() {
  if constexpr (requires { typename Weights::Reader; }) {
    return Identity<typename Weights::Reader>{};
  } else {
    return Identity<StaticReader<Weights>>{};
  }
}

// Member `j` of a stage's group, as a stage of its own.
template <class Stage> struct GroupMember {
  const Stage& stage;
  int j;

  template <int I> constexpr auto tile(int /*zero*/ = 0, Site site = Site::here()) const {
    return stage.template tile<I>(j, site);
  }
};

// The factor that the unpacked weights lack.
template <class Weights> constexpr float shortfall_of() {
  if constexpr (requires { Weights::kShortfall; }) {
    return Weights::kShortfall;
  } else {
    return has_mantissa_scales(Weights::kFormat) ? kNvFp4Shortfall : 1;
  }
}
template <class Weights, int Cols>
TILEPIPE_DEVICE void restore_shortfall([[maybe_unused]] RegisterTile<float, Cols>& sums,
                                       [[maybe_unused]] Site site) {
  if constexpr (shortfall_of<Weights>() != 1) {
    map(
        sums,
        [](float x, Coord /*at*/) {
          constexpr float kShortfall = shortfall_of<Weights>();
          return isa::mul_rn(x, kShortfall);
        },
        site);
  }
}

}  // namespace detail

// The warpgroups of the ring's consumer split the weights' rows between them. Two `Operands` take
// turns: the tensor cores read one while the threads unpack the other. One saves 16 registers, for
// an SM with enough other warpgroups to fill its waits.
template <class Ring, class Weights, int Operands = 2> class UnpackingMma {
  using Tokens = typename Ring::PayloadType::template Tile<0>;
  static constexpr int kThreads = Ring::kConsumer.threads;
  static_assert(kThreads % kWarpgroupThreads == 0,
                "An MMA role needs whole warpgroups: give its role a multiple of 128 threads, and "
                "take a bare pipeline's view with consumer(role).");
  static_assert(Ring::num_group_stages >= 2, "An MMA role holds two stages: give it at least 2.");
  static_assert(Tokens::kCols == kWeightStageCols, "A stage of tokens has 128 columns.");
  static_assert(Operands == 1 || Operands == 2, "Weights are unpacked into 1 or 2 operands.");

 public:
  using Stage = ConsumerStage<Ring>;
  using Result =
      WarpgroupTile<float, Weights::kRows / (kThreads / kWarpgroupThreads), Tokens::kRows>;

  TILEPIPE_DEVICE explicit UnpackingMma(InputConsumer<Ring> consumer)
      : running_(consumer.none()), warp_(consumer.warp()) {}

  // `start` begins a sum and `add` continues it. Each stage is released once it has been read.
  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace place = {}, Site site = Site::here()) {
    TILEPIPE_UNROLL
    for (auto& chunk : accumulator_.chunks) isa::wgmma_fence_also(chunk.registers);
    TILEPIPE_UNROLL
    for (int chunk = 0; chunk < Result::kChunks; ++chunk)
      readers_[chunk] = {Result::origin(warp_, chunk).row, place.origin.col};
    issue(stage, place.k, true, site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace place = {}, Site site = Site::here()) {
    issue(stage, place.k, false, site);
  }

  // Waits for the last MMAs, and gives this warpgroup's sums, as [weights' rows, tokens].
  TILEPIPE_DEVICE Result& finish(Site site = Site::here()) {
    if constexpr (Operands == 2) {
      mma_wait<0>(site);
      running_.release_after_use(site);
    }
    TILEPIPE_UNROLL
    for (auto& chunk : accumulator_.chunks) {
      isa::pin(chunk.registers);
      detail::restore_shortfall<Weights>(chunk, site);
    }
    return accumulator_;
  }

 private:
  using Operand = RegisterTile<detail::Mutable<typename Tokens::Element>, kUnpackedCols>;
  using Reader = typename decltype(detail::reader_of<Weights>())::Type;

  TILEPIPE_DEVICE void issue(Stage& stage, int k, bool first, Site site) {
    multiply(stage, k, first, !first, site);
    detail::for_each_of(detail::IndicesBelow<Ring::k_group_size - 1>{}, [&](int before) {
      multiply(detail::GroupMember<Stage>{stage, before + 1}, k + (before + 1) * kWeightStageCols,
               false, false, site);
    });
    if constexpr (Operands == 2) {
      running_.adopt(stage);
    } else {
      stage.release_after_use(site);
    }
  }

  // `follows` says that the last MMAs of the stage before may still be running.
  template <class Member>
  TILEPIPE_DEVICE void multiply(const Member& member, int k, bool first, bool follows, Site site) {
    const auto tokens = mma_operand(member.template tile<0>(0, site));
    TILEPIPE_UNROLL
    for (int turn = 0; turn < kWeightStageCols / kUnpackedCols * Result::kChunks; ++turn) {
      const int chunk = turn % Result::kChunks;
      const int part = turn / Result::kChunks;
      Operand& operand = operands_[turn % Operands];
      readers_[chunk].unpack(operand, member, k, part * kUnpackedCols, site);
      mma_fence(operand, site);
      mma_async(accumulator_.chunks[chunk], operand, tokens.template columns<kUnpackedCols>(part),
                !first || part > 0, site);
      mma_commit(site);
      mma_wait<Operands - 1>(site);
      if (Operands == 2 && turn == 0 && follows) running_.release_after_use(site);
    }
  }

  Result accumulator_;
  Operand operands_[Operands];
  Stage running_;  // Its MMAs may still be reading its tokens.
  Reader readers_[Result::kChunks];
  int warp_;
};

}  // namespace tilepipe
