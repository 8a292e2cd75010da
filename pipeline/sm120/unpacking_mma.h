// SM120's MMA role for quantised weights and 16-bit tokens. It is Hopper's `UnpackingMma`, with the
// same forms of weights and the same calls, on mma.sync: it sums weights * tokens^T.
//
//   UnpackingWarpMma<Ring, Weights> mma(consumer);
#pragma once

#include <tilepipe/pipeline/registers/warp_mma.h>
#include <tilepipe/pipeline/sm90/unpacking_mma.h>

namespace tilepipe {

// An `MmaRole` of whole warpgroups, for a multiple of 16 tokens.
template <class Ring, class Weights> class UnpackingWarpMma {
  using Tokens = typename Ring::PayloadType::template Tile<0>;
  static constexpr int kWarpgroups = Ring::kConsumer.threads / kWarpgroupThreads;
  static_assert(Tokens::kCols == kWeightStageCols && Tokens::kRows % 16 == 0 &&
                    Ring::k_group_size == 1,
                "A stage has one tile of tokens, of 128 columns and a multiple of 16 rows.");

 public:
  using Stage = ConsumerStage<Ring>;
  using Result = WarpgroupTile<float, Weights::kRows / kWarpgroups, Tokens::kRows>;

  TILEPIPE_DEVICE explicit UnpackingWarpMma(InputConsumer<Ring> consumer)
      : warp_(consumer.warp()) {}

  // `start` begins a sum and `add` continues it. Each releases its stage.
  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace place = {}, Site site = Site::here()) {
    accumulator_ = {};
    TILEPIPE_UNROLL
    for (int chunk = 0; chunk < Result::kChunks; ++chunk)
      readers_[chunk] = {Result::origin(warp_, chunk).row, place.origin.col};
    add(detail::move(stage), place, site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace place = {}, Site site = Site::here()) {
    const auto tokens = stage.template tile<0>(0, site);
    detail::for_each_of(
        detail::IndicesBelow<kWeightStageCols / kUnpackedCols>{},
        [&](int part) __attribute__((always_inline)) {
          RegisterTile<typename Tokens::Element, kUnpackedCols> weights[Result::kChunks];
          TILEPIPE_UNROLL
          for (int chunk = 0; chunk < Result::kChunks; ++chunk)
            readers_[chunk].unpack(weights[chunk], stage, place.k, part * kUnpackedCols, site);
          TILEPIPE_UNROLL
          for (int i = 0; i < Tokens::kRows / 16; ++i) {
            const auto some = load_tile(tokens.template tile<16, kUnpackedCols>(i, part), site);
            TILEPIPE_UNROLL
            for (int chunk = 0; chunk < Result::kChunks; ++chunk)
              detail::add_warp_product(accumulator_.chunks[chunk], 16 * i, weights[chunk], some,
                                       site);
          }
        });
    stage.release(site);
  }

  // This warp's sums, as [weights' rows, tokens]. Call it once for each `start`.
  TILEPIPE_DEVICE Result& finish(Site site = Site::here()) {
    TILEPIPE_UNROLL
    for (auto& chunk : accumulator_.chunks) detail::restore_shortfall<Weights>(chunk, site);
    return accumulator_;
  }

 private:
  Result accumulator_;
  typename decltype(detail::reader_of<Weights>())::Type readers_[Result::kChunks];
  int warp_;
};

}  // namespace tilepipe
