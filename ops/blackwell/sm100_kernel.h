// D = A * B^T on SM100, dense or block-scaled, summed in f32 in order along K. Not part of the
// public interface.
//
// Persistent blocks of three roles. The sums are in tensor memory, where one tile's MMAs run while
// the epilogue stores the tile before.
#pragma once

#include <tilepipe/ops/blackwell/parts.h>
#include <tilepipe/pipeline/epilogue.h>
#include <tilepipe/pipeline/sm100/output_pipeline.h>
#include <tilepipe/pipeline/sm100/tensor_memory_mma.h>

namespace tilepipe::detail {

inline constexpr int kSm100OutputSlots = 2;

template <BlackwellConfig C> struct Sm100Gemm {
  using Parts = BlackwellParts<C>;
  using Tiles = typename Parts::Tiles;
  using Store = Role<"epilogue", RoleShape{kWarpgroupThreads}>;
  using Load = Role<"load", RoleShape{Parts::kLoadThreads}>;
  using Math = Role<"mma", RoleShape{kWarpThreads}>;
  using Team = Roles<Store, Load, Math>;
  using Ring = Link<Team, Load, typename Parts::Pipe, Math>;
  static constexpr int kScaleColumns = scale_columns<Ring>();
  static constexpr int kAccumulators = min_of((kTmemColumns - kScaleColumns) / C.tile_n, 2);
  using Sums =
      OutputLink<Team, Math, OutputTilePipeline<kAccumulators, C.tile_n>, Store, kScaleColumns>;
  using Output = Select<C.tma_output, TmaEpilogue<typename Parts::Out, Store, kSm100OutputSlots>,
                        DirectEpilogue<typename Parts::Out>>;
  static constexpr int kSliceCols = 64;

  using Params = typename Parts::Params;
  struct Smem {
    typename Ring::Storage ring;
    typename Output::Storage slabs;
    typename Sums::Storage sums;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, Sums& accumulators,
                                       const Params& p) {
    const TensorMemoryMma<Ring> mma(accumulators.spare_columns());
    for ([[maybe_unused]] const auto tile : Tiles(p.schedule)) {
      const auto sums = accumulators.producer();
      mma.start(sums, consumer.acquire());
      TILEPIPE_NO_UNROLL
      for (int k = 1; k < p.k_tiles; ++k) mma.add(sums, consumer.acquire());
    }
  }

  TILEPIPE_DEVICE static void store(Store role, Sums& accumulators, const Params& p, Smem& smem) {
    Output output(p.d, smem.slabs, role.warp);
    for (const auto tile : Tiles(p.schedule)) {
      const Coord origin = tile.origin();
      const auto sums = accumulators.consumer();
      TILEPIPE_NO_UNROLL
      for (int col = 0; col < C.tile_n && origin.col + col < p.d.cols; col += kSliceCols) {
        auto slice = sums.template load<kSliceCols>(col);
        p.scale_and_bias.apply(slice.chunks, origin.col + col);
        output.write(slice, origin + Coord{0, col});
      }
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Parts::prefetch(p);
    Ring ring(smem.ring, "operands");
    Sums accumulators(smem.sums, "sums");
    Team::wire(ring, accumulators)
        .run([&](Load) { Parts::load(ring.producer(), p); },
             [&](Math) { multiply(ring.consumer(), accumulators, p); },
             [&](Store role) { store(role, accumulators, p, smem); });
  }
};

}  // namespace tilepipe::detail
