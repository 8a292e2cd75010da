// An FP8 MMA role whose B has a scale for each row and 128 of K: the tokens of a swapped product,
// or the second operand of a weight gradient. A has such scales too, or one for each 128 x 128. A
// payload of two tiles has no scales, and is only summed in f32.
//
//   PromotedMma mma(consumer);
//   mma.start(consumer.acquire(), work.stage(0));
//   for (int step = 1; step < k_tiles; ++step) mma.add(consumer.acquire(), work.stage(step));
//   epilogue.write(mma.finish(), origin);
//
// Its bits are those of `BlockScaledMma`. A stage may be 1, 2 or 4 blocks of 128 deep.
//
// `start` and `add` return with the MMAs of their last block running, and the next call promotes
// it. So the caller's wait for the next stage, and the loads of the scales, happen while MMAs run.
#pragma once

#include <tilepipe/pipeline/load/block_scales.h>
#include <tilepipe/pipeline/schedule/work.h>
#include <tilepipe/pipeline/sm90/mma.h>
#include <tilepipe/pipeline/tile_pipeline.h>
#include <tilepipe/runtime/isa/arithmetic.h>

namespace tilepipe {

template <class Ring> class PromotedMma {
  using ATile = typename Ring::ATile;
  static constexpr int kCols = Ring::BTile::kRows;
  static constexpr int kBlocks = ATile::kCols / kScaleBlock;
  static constexpr bool kScaled = Ring::PayloadType::kHasScales;
  static_assert(Ring::kConsumer.threads % kWarpgroupThreads == 0,
                "An MMA role needs whole warpgroups: give its role a multiple of 128 threads, and "
                "take a bare pipeline's view with consumer(role).");
  static_assert(ATile::kRows * kWarpgroupThreads == kWarpgroupRows * Ring::kConsumer.threads &&
                    kCols <= 128 && kScaleWindow % kBlocks == 0,
                "The tiles do not fit this MMA role: give each warpgroup 64 rows, at most 128 "
                "columns, and a depth of 128, 256 or 512.");

 public:
  using Stage = ConsumerStage<Ring>;
  using Result = WarpgroupTile<float, kWarpgroupRows, kCols>;

  TILEPIPE_DEVICE explicit PromotedMma(InputConsumer<Ring> consumer)
      : running_(consumer.none()), warp_(consumer.warp()) {}

  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace place, Site site = Site::here()) {
    // Adding to -0 changes no bit of any number, so the first promotion is like the others.
    TILEPIPE_UNROLL
    for (int i = 0; i < kCols / 2; ++i) total_.chunks[0][{i, site}] = -0.0F;
    first_a_ = a_of(stage, site).descriptor.low - index_of(stage, 0) * kStepOfA;
    first_b_ = b_of(stage, site).descriptor.low - index_of(stage, 0) * kStepOfB;
    if constexpr (kScaled) {
      // Pinned, or the compiler works it out again for each stage.
      first_cols_[0] = cols_of(stage, site).address - index_of(stage, 0) * step_of_cols();
      isa::pin(first_cols_);
    }
    multiply(stage, place.k, false, site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace place, Site site = Site::here()) {
    multiply(stage, place.k, kLooksAhead, site);
  }
  TILEPIPE_DEVICE Result& finish(Site site = Site::here()) {
    if constexpr (kLooksAhead) drain(site);
    return total_;
  }

 private:
  using Map = AccumulatorMap;
  // The producer cannot fill a ring of one stage while this role holds it.
  static constexpr bool kLooksAhead = Ring::num_group_stages >= 2;
  // From one stage's descriptor to the next's.
  static constexpr u32 kStepOfA = Ring::ATileArray::tile_stride_bytes / 16;
  static constexpr u32 kStepOfB = Ring::BTileArray::tile_stride_bytes / 16;
  // A thread's two rows share a scale if A has one for each 128 x 128.
  static constexpr int kRowScales =
      Ring::PayloadType::template Tile<(kScaled ? 2 : 0)>::kCols == kScaleWindow ? 1 : 2;
  static constexpr int kGroups = kCols / 8;
  // Two blocks on an SM have too few registers for the factors of 128 columns beside their sums. So
  // with a ring that leaves room for a second block, the last are made during the promotion.
  static constexpr bool kMayShareSm = Ring::k_group_size == 1 && ATile::kRows == kWarpgroupRows &&
                                      2 * sizeof(typename Ring::Storage) <= kMaxSmemBytes;
  static constexpr int kEarlyGroups =
      kScaled && kMayShareSm && kBlocks == 1 ? min_of(kGroups, 10) : kGroups;

  struct Scales {
    float rows[kRowScales];
    Vector<float, 2> cols[kGroups];
  };

  // `follows` says that the last block of the stage before is still running.
  //
  // ptxas moves a load that follows the MMAs to just behind the first, and the other three then
  // wait for its products. So a deep stage's loads precede its MMAs. A stage of one block may be
  // too wide to spare the registers for that: its loads follow the arrival, which they cannot pass.
  TILEPIPE_DEVICE void multiply(Stage& stage, int k, bool follows, Site site) {
    detail::for_each_of(detail::IndicesBelow<Ring::k_group_size>{}, [&](int j) {
      multiply_member(stage, j, k + j * ATile::kCols, follows, site);
    });
    running_.adopt(stage);
    if constexpr (!kLooksAhead) drain(site);
  }
  TILEPIPE_DEVICE void multiply_member(const Stage& stage, int j, int k, bool follows, Site site) {
    if constexpr (kScaled && kBlocks > 1) read(stage, j, k, site);
    TILEPIPE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      if (j > 0 || block > 0 || follows) promote(site);
      issue(stage, j, block, site);
      if (j == 0 && block == 0 && follows) running_.release_after_use(site);
      if constexpr (kScaled) {
        if constexpr (kBlocks == 1) read(stage, j, k, site);
        TILEPIPE_UNROLL
        for (int i = 0; i < Map::value_at(0, kEarlyGroups); ++i)
          factors_[place_of(i)] = factor(scales_[block], i);
        // Without the pin, these products sink below the wait, where the tensor cores idle.
        isa::pin(factors_);
      }
    }
  }

  TILEPIPE_DEVICE void drain(Site site) {
    promote(site);
    if constexpr (kEarlyGroups < kGroups) {
      running_.release(site);
    } else {
      running_.release_after_use(site);
    }
  }

  static constexpr u32 index_of(const Stage& stage, int j) {
    return stage.stage() * Ring::k_group_size + static_cast<u32>(j);
  }
  TILEPIPE_DEVICE auto a_of(const Stage& stage, Site site) const {
    return mma_operand(stage.get_a_tile(0, site)).template rows<kWarpgroupRows>(warp_ >> 2);
  }
  TILEPIPE_DEVICE static auto b_of(const Stage& stage, Site site) {
    return mma_operand(stage.get_b_tile(0, site));
  }

  // The thread's first scale of B, and its distance in bytes from one stage to the next.
  TILEPIPE_DEVICE static SharedPtr<const float> cols_of(const Stage& stage, Site site) {
    return stage.get_sfb_tile(0, site)(0, Result::Chunk::coord(0).col, site);
  }
  static constexpr u32 step_of_cols() { return Ring::SFBTileArray::tile_stride_bytes; }

  TILEPIPE_DEVICE void issue(const Stage& stage, int j, int block, Site site) {
    auto a = a_of(stage, site);
    auto b = b_of(stage, site);
    // The same descriptors in one instruction each, as this lies between two stages' MMAs.
    a.descriptor.low = first_a_ + index_of(stage, j) * kStepOfA;
    b.descriptor.low = first_b_ + index_of(stage, j) * kStepOfB;
    mma_fence(partial_, site);
    mma_async(partial_, a.template columns<kScaleBlock>(block),
              b.template columns<kScaleBlock>(block), false, site);
    mma_commit(site);
  }

  TILEPIPE_DEVICE void promote(Site site) {
    mma_wait<0>(partial_, site);
    auto& total = total_.chunks[0];
    TILEPIPE_UNROLL
    for (int i = 0; i < kCols / 2; ++i) {
      if constexpr (kEarlyGroups < kGroups) {
        if (i == kCols / 4) read_cols(running_, 0, 0, kEarlyGroups, kGroups, site);
      }
      const float scale = !kScaled                          ? 1.0F
                          : Map::group_of(i) < kEarlyGroups ? factors_[place_of(i)]
                                                            : factor(scales_[0], i);
      total[{i, site}] = isa::fma_rn(scale, partial_[{i, site}], total[{i, site}]);
    }
  }

  TILEPIPE_DEVICE void read(const Stage& stage, int j, [[maybe_unused]] int k, Site site) {
    const auto sfa = stage.get_sfa_tile(j, site);
    TILEPIPE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      auto& rows = scales_[block].rows;
      if constexpr (kRowScales == 1) {
        rows[0] = (sfa(0, detail::scale_index(k) & (kScaleWindow - 1), site) + block).load(site);
      } else {
        const int row = Result::origin(warp_, 0).row + Result::Chunk::coord(0).row;
        rows[0] = sfa(block, row, site).load(site);
        rows[1] = sfa(block, row + 8, site).load(site);
      }
      read_cols(stage, j, block, 0, kEarlyGroups, site);
    }
  }

  // Those of the groups of 8 columns from `begin` to before `end`, at constant offsets.
  TILEPIPE_DEVICE void read_cols(const Stage& stage, int j, int block, int begin, int end,
                                 Site site) {
    constexpr Layout kLayout = Ring::SFBTile::kLayout;
    auto first = cols_of(stage, site);
    first.address = first_cols_[0] + index_of(stage, j) * step_of_cols();
    TILEPIPE_UNROLL
    for (int i = begin; i < end; ++i)
      scales_[block].cols[i] = (first + offset_in<kLayout>(block, 8 * i)).template load<2>(site);
  }

  TILEPIPE_DEVICE static float factor(const Scales& scales, int element) {
    return isa::mul_rn(scales.rows[Map::half_of(element) % kRowScales],
                       scales.cols[Map::group_of(element)][Map::side_of(element)]);
  }
  // Of an element's factor.
  static constexpr int place_of(int element) {
    return kRowScales == 2 ? element : 2 * Map::group_of(element) + Map::side_of(element);
  }

  Result total_;
  typename Result::Chunk partial_;
  Scales scales_[kBlocks] = {};
  float factors_[2 * kRowScales * kEarlyGroups] = {};  // For `partial_`: A's scales times B's.
  Stage running_;                                      // Its last block has not been promoted.
  u32 first_a_ = 0;                                    // The descriptors of the ring's first stage.
  u32 first_b_ = 0;
  u32 first_cols_[1] = {};  // `cols_of` that stage.
  int warp_;
};

}  // namespace tilepipe
