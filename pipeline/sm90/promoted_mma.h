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
  static_assert(ATile::kRows * kWarpgroupThreads == kWarpgroupRows * Ring::kConsumer.threads &&
                    kCols <= 128 && kScaleWindow % kBlocks == 0 && Ring::k_group_size == 1,
                "The tiles do not fit this MMA role: give each warpgroup 64 rows, at most 128 "
                "columns, and a depth of 128, 256 or 512.");

 public:
  using Stage = ConsumerStage<Ring>;
  using Result = WarpgroupTile<float, kWarpgroupRows, kCols>;

  TILEPIPE_DEVICE explicit PromotedMma(InputConsumer<Ring> consumer) : warp_(consumer.warp()) {}

  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace place, Site site = Site::here()) {
    multiply(stage, place.k, true, site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace place, Site site = Site::here()) {
    multiply(stage, place.k, false, site);
  }
  constexpr Result& finish() { return total_; }

 private:
  using Map = AccumulatorMap;

  struct Scales {
    Vector<float, 2> rows;
    Vector<float, 2> cols[kCols / 8];
  };

  TILEPIPE_DEVICE void multiply(Stage& stage, int k, bool begins, Site site) {
    const auto [a_tile, b_tile] = stage.get_tile(0, site);
    const auto a = mma_operand(a_tile).template rows<kWarpgroupRows>(warp_ >> 2);
    const auto b = mma_operand(b_tile);
    auto& total = total_.chunks[0];
    TILEPIPE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      mma_fence(partial_, site);
      mma_async(partial_, a.template columns<kScaleBlock>(block),
                b.template columns<kScaleBlock>(block), false, site);
      mma_commit(site);
      const Scales scales = read(stage, block, k, site);
      mma_wait<0>(partial_, site);
      // ptxas multiplies the scales while the MMA runs, which the machine-code tests hold it to.
      if (block == kBlocks - 1) stage.release_after_use(site);
      TILEPIPE_UNROLL
      for (int i = 0; i < kCols / 2; ++i) {
        const float scale = kScaled ? isa::mul_rn(scales.rows[Map::half_of(i)],
                                                  scales.cols[Map::group_of(i)][Map::side_of(i)])
                                    : 1.0F;
        const float sum = partial_[{i, site}];
        total[{i, site}] = begins && block == 0 ? isa::mul_rn(scale, sum)
                                                : isa::fma_rn(scale, sum, total[{i, site}]);
      }
    }
  }

  TILEPIPE_DEVICE Scales read([[maybe_unused]] const Stage& stage, [[maybe_unused]] int block,
                              [[maybe_unused]] int k, [[maybe_unused]] Site site) const {
    Scales scales{};
    if constexpr (kScaled) {
      const auto [sfa, sfb] = stage.get_sf_tile(0, site);
      const Coord mine = Result::Chunk::coord(0);
      if constexpr (Ring::SFATile::kCols == kScaleWindow) {
        const int index = (detail::scale_index(k) + block) & (kScaleWindow - 1);
        scales.rows[0] = scales.rows[1] = sfa(0, index, site).load(site);
      } else {
        const int row = Result::origin(warp_, 0).row + mine.row;
        scales.rows = {{sfa(block, row, site).load(site), sfa(block, row + 8, site).load(site)}};
      }
      TILEPIPE_UNROLL
      for (int i = 0; i < kCols / 8; ++i)
        scales.cols[i] = sfb(block, 8 * i + mine.col, site).template load<2>(site);
    }
    return scales;
  }

  Result total_;
  typename Result::Chunk partial_;
  int warp_;
};

}  // namespace tilepipe
