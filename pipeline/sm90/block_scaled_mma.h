// The MMA role of a block-scaled FP8 product on Hopper. The tensor cores' FP8 sums are narrow, and
// they know no scales, so each 128 of K is multiplied alone and then added in f32:
// total += scale_a * scale_b * partial. A payload of only A and B has scales of 1.
//
//   BlockScaledMma mma(consumer);
//   mma.start(consumer.acquire(), work.stage(0));
//   for (int step = 1; step < k_tiles; ++step) mma.add(consumer.acquire(), work.stage(step));
//   epilogue.write(mma.finish(), origin);
//
// For full speed use `open`, `issue` and `promote`, and open the next stage while the last chunk
// runs, as ops/gemm/sm90/block_scaled_kernel.h does.
#pragma once

#include <tilepipe/pipeline/concepts.h>
#include <tilepipe/pipeline/load/block_scales.h>
#include <tilepipe/pipeline/sm90/mma.h>
#include <tilepipe/pipeline/tile_pipeline.h>
#include <tilepipe/runtime/isa/arithmetic.h>

namespace tilepipe {

template <class Ring> class BlockScaledMma {
  using ATile = typename Ring::ATile;
  using BTile = typename Ring::BTile;
  static constexpr int kThreads = Ring::kConsumer.threads;
  static constexpr int kCols = BTile::kRows;
  static_assert(kThreads % kWarpgroupThreads == 0,
                "An MMA role needs whole warpgroups: give its role a multiple of 128 threads, and "
                "take a bare pipeline's view with consumer(role).");
  static constexpr bool kScaled = Ring::PayloadType::kHasScales;
  template <int I> using ScaleTile = typename Ring::PayloadType::template Tile<(kScaled ? I : 0)>;
  static constexpr Layout kScalesA = ScaleTile<2>::kLayout;
  static constexpr Layout kScalesB = ScaleTile<3>::kLayout;
  static constexpr bool kHalves = kScaled && kScalesB == halves_scale_layout();
  static_assert(ATile::kCols == kScaleBlock &&
                    (!kScaled || (kScalesA == a_scale_layout(ATile::kRows) &&
                                  (kHalves || kScalesB == b_scale_layout(kCols)))),
                "The tiles do not fit the block scales: make them 128 deep, with a_scale_layout "
                "and b_scale_layout.");
  static constexpr int kRows = ATile::kRows / (kThreads / kWarpgroupThreads);
  // The totals and one partial sum must fit the registers together.
  static constexpr int kChunkCols = kCols > 192 ? kCols / 2 : kCols;
  // Columns that are sure to share a scale of B.
  static constexpr int kSpan = detail::gcd(kHalves ? kCols / 2 : kChunkCols, kScaleBlock);

 public:
  using Stage = ConsumerStage<Ring>;
  using Result = WarpgroupTile<float, kRows, kCols, kChunkCols>;
  static constexpr int kChunks = Result::kChunks;

  TILEPIPE_DEVICE explicit BlockScaledMma(InputConsumer<Ring> consumer)
      : opened_(consumer.none()),
        running_(consumer.none()),
        all_a_(consumer, consumer.warp() >> 2),
        all_b_(consumer),
        warp_(consumer.warp()) {}

  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace place, Site site = Site::here()) {
    multiply_group(stage, place.origin, detail::scale_index(place.k), true, Ring::k_group_size,
                   site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace place, Site site = Site::here()) {
    multiply_group(stage, place.origin, detail::scale_index(place.k), false, Ring::k_group_size,
                   site);
  }
  constexpr Result& finish() { return total_; }

  // `start` and `add` in one, for the tile at `origin`. `k` counts blocks of 128, and block 0
  // begins the sum.
  // `members` is for a short group: how many of its tiles were loaded.
  TILEPIPE_DEVICE void multiply(Stage&& stage, Coord origin, int k,
                                int members = Ring::k_group_size, Site site = Site::here()) {
    multiply_group(stage, origin, k, k == 0, members, site);
  }

  // Step 1: takes a stage and reads its scales. It may come before the last `promote` of the stage
  // before, which takes the wait and the loads off the path between two MMAs.
  TILEPIPE_DEVICE void open(Stage&& stage, Coord origin, int k, Site site = Site::here()) {
    static_assert(Ring::k_group_size == 1 && Ring::num_group_stages >= 2,
                  "The separate steps need groups of 1 and at least 2 stages: use multiply().");
    read(stage, 0, origin, k, site);
    opened_.adopt(stage);
  }

  // Step 2, for each chunk in order: starts its MMAs. Until `promote`, the chunk's total still
  // holds the tile before, and may be written out.
  TILEPIPE_DEVICE void issue(int chunk, Site site = Site::here()) {
    if (chunk == 0) running_.adopt(opened_);
    run(chunk, site);
  }

  // Step 3: waits for the chunk and adds it to the total, or if `first`, begins the total.
  TILEPIPE_DEVICE void promote(int chunk, bool first, Site site = Site::here()) {
    mma_wait<0>(partial_, site);
    if (chunk == kChunks - 1) running_.release_after_use(site);
    accumulate(chunk, first, site);
  }

  constexpr Result& result() { return total_; }

 private:
  using A = decltype(mma_operand(ATile{}).template rows<kRows>(0));
  using B = decltype(mma_operand(BTile{}).template rows<kCols>(0));
  static constexpr int kRowBlocks = kRows / kWarpgroupRows;

  TILEPIPE_DEVICE void multiply_group(Stage& stage, Coord origin, int k, bool first, int members,
                                      Site site) {
    TILEPIPE_UNROLL
    for (int j = 0; j < Ring::k_group_size; ++j) {
      if (j > 0 && j >= members) break;
      read(stage, j, origin, k + j, site);
      TILEPIPE_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        run(chunk, site);
        mma_wait<0>(partial_, site);
        accumulate(chunk, first && j == 0, site);
      }
    }
    stage.release_after_use(site);
  }

  TILEPIPE_DEVICE void read(const Stage& stage, int j, Coord origin, int k, Site site) {
    a_ = all_a_(stage, j, site);
    b_ = all_b_(stage, j, site);
    if constexpr (kScaled) read_scales(stage, j, origin, k, site);
  }

  TILEPIPE_DEVICE void read_scales(const Stage& stage, int j, Coord origin, int k, Site site) {
    const auto [sfa, sfb] = stage.get_sf_tile(j, site);
    TILEPIPE_UNROLL
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const int row = Result::origin(warp_, i / 2 * Result::kChunksPerRow).row +
                      Result::Chunk::coord(AccumulatorMap::value_at(i % 2, 0)).row;
      of_a_[i] = sfa(0, row, site).load(site);
    }
    const int skipped = kCols % kScaleBlock == 0 ? 0 : origin.col & (kScaleBlock - 1);
    TILEPIPE_UNROLL
    for (int i = 0; i < kCols / kSpan; ++i) {
      const int row = kHalves ? i : detail::scale_index(skipped + i * kSpan);
      of_b_[i] = sfb(row, k & (kScaleWindow - 1), site).load(site);
    }
  }

  TILEPIPE_DEVICE void run(int chunk, Site site) {
    const int row_block = chunk / Result::kChunksPerRow;
    const int col_block = chunk % Result::kChunksPerRow;
    mma_fence(partial_, site);
    mma_async(partial_, a_.template rows<kWarpgroupRows>(row_block),
              b_.template rows<kChunkCols>(col_block), false, site);
    mma_commit(site);
    if constexpr (kScaled) combine_scales(row_block, col_block);
  }

  TILEPIPE_DEVICE void combine_scales(int row_block, int col_block) {
    TILEPIPE_UNROLL
    for (int i = 0; i < 2 * kChunkCols / kSpan; ++i) {
      scales_[i] =
          isa::mul_rn(of_a_[2 * row_block + i % 2], of_b_[col_block * kChunkCols / kSpan + i / 2]);
    }
    // Without the pin, these products sink below the wait, where the tensor cores idle.
    isa::pin(scales_);
  }

  TILEPIPE_DEVICE void accumulate(int chunk, bool first, Site site) {
    auto& total = total_.chunks[chunk];
    TILEPIPE_UNROLL
    for (int i = 0; i < kChunkCols / 2; ++i) {
      const int span = AccumulatorMap::col_of(i) / kSpan;
      const float scale = kScaled ? scales_[2 * span + AccumulatorMap::half_of(i)] : 1.0F;
      const float sum = partial_[{i, site}];
      total[{i, site}] =
          first ? isa::mul_rn(scale, sum) : isa::fma_rn(scale, sum, total[{i, site}]);
    }
  }

  Result total_;
  typename Result::Chunk partial_;
  Stage opened_;
  Stage running_;
  StageOperands<Ring, 0, kRows> all_a_;
  StageOperands<Ring, 1> all_b_;
  A a_;
  B b_;
  float of_a_[2 * kRowBlocks] = {};
  float of_b_[kCols / kSpan] = {};
  float scales_[2 * kChunkCols / kSpan] = {};
  int warp_;
};

}  // namespace tilepipe
