// SM120's MMA role: it sums A * B^T over the stages of a `TilePipeline`, or with their scales over
// those of a `BlockScaledTilePipeline`, and releases each stage once it has been read.
//
//   WarpMma<Ring, kConfig> mma(consumer);
//   mma.start(consumer.acquire());
//   for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire());
//   epilogue.write(mma.finish(), origin);
#pragma once

#include <tilepipe/pipeline/sm120/emitter.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {

// An `MmaRole`. The ring's consumer has exactly the warps that `C` names.
template <class Ring, EmitterConfig C> class WarpMma {
  using Emitter = TensorCoreIntrinEmitterSM120<C>;
  using Payload = typename Ring::PayloadType;
  static_assert(Ring::kConsumer.threads == Emitter::kThreads,
                "The MMA role and its emitter disagree: give the role 32 threads for each warp of "
                "block_row_warps x block_col_warps.");
  static_assert((C.is_blockscaled ? Payload::kHasScales : Payload::kTiles == 2),
                "A block-scaled emitter needs a BlockScaledTilePipeline, and a plain one a "
                "TilePipeline.");

  // The emitter is content with part of a tile, but this role must leave none of it out.
  template <int I, class Operand>
  static constexpr bool kCovers = Payload::template Tile<I>::kSize * Operand::kPacking ==
                                  Operand::kTileRows * Emitter::kBlocks * Operand::kBlockK;
  static_assert(kCovers<0, typename Emitter::FragmentsA> &&
                    kCovers<1, typename Emitter::FragmentsB>,
                "The stage's tiles are not the emitter's: its warps must cover their rows, and its "
                "chunk their K in whole K blocks.");

 public:
  using Stage = ConsumerStage<Ring>;
  using Result = typename Emitter::Accumulator;

  TILEPIPE_DEVICE explicit WarpMma(InputConsumer<Ring> consumer, Site site = Site::here())
      : emitter_(consumer.warp() * kWarpThreads + isa::lane_index(), site) {}

  // Begins a sum. `members` is for a short group: how many of its tiles were loaded.
  TILEPIPE_DEVICE void start(Stage&& stage, int members = Ring::k_group_size,
                             Site site = Site::here()) {
    clear();
    add(detail::move(stage), members, site);
  }
  // Or begin with this, so that one `add` in a loop serves every stage.
  TILEPIPE_DEVICE void clear() { accumulator_.clear(); }

  // mma.sync is synchronous, so the stage is free at once.
  TILEPIPE_DEVICE void add(Stage&& stage, int members = Ring::k_group_size,
                           Site site = Site::here()) {
    isa::require_inside(members >= 1 && members <= Ring::k_group_size,
                        "the count of members is outside the stage's group", site);
    TILEPIPE_NO_UNROLL
    for (int j = 0; j < members; ++j) {
      const auto [a, b] = stage.get_tile(j, site);
      if constexpr (C.is_blockscaled) {
        const auto [sfa, sfb] = stage.get_sf_tile(j, site);
        add_scaled(a, b, sfa, sfb, site);
      } else {
        emitter_.mma_fulltile(a, b, accumulator_, site);
      }
    }
    stage.release(site);
  }

  // The calls of `MmaRole`. This role has no use for the place.
  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace /*place*/, Site site = Site::here()) {
    start(detail::move(stage), Ring::k_group_size, site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace /*place*/, Site site = Site::here()) {
    add(detail::move(stage), Ring::k_group_size, site);
  }

  // This warp's sums. They stay until the next `start` or `clear`.
  constexpr Result& finish() { return accumulator_; }

 private:
  template <class A, class B, class Sfa, class Sfb>
  TILEPIPE_DEVICE void add_scaled(A a, B b, Sfa sfa, Sfb sfb, Site site) {
    constexpr SfLayout kChunks = SfLayout::kBlockscaledChunkKMajor;
    // A warp of 16 rows cannot use the compact scale words, which cover 32.
    if constexpr (C.warp_row_tiles == kWarpRows) {
      typename Emitter::FragmentsA of_a;
      typename Emitter::FragmentsB of_b;
      TILEPIPE_UNROLL
      for (int block = 0; block < Emitter::kBlocks; ++block) {
        emitter_.ldmatrix_a(of_a, a, block, 0, site);
        emitter_.ldmatrix_b(of_b, b, block, 0, site);
        emitter_.template mma<SfOptions{.sf_layout = kChunks}>(of_a, of_b, accumulator_, block, sfa,
                                                               sfb, 0, site);
      }
    } else {
      emitter_.template mma_blockscaled_fulltile<kChunks>(a, b, accumulator_, sfa, sfb, site);
    }
  }

  Emitter emitter_;
  Result accumulator_;
};

}  // namespace tilepipe
