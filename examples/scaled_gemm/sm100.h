// The block-scaled GEMM on SM100. Its tensor cores take no f32 scales, so each stage is multiplied
// into an accumulator of its own, which the epilogue's warps scale and add up in registers.
#pragma once

#include <tilepipe/pipeline/epilogue/promotion.h>
#include <tilepipe/pipeline/sm100/output_pipeline.h>
#include <tilepipe/pipeline/sm100/tensor_memory_mma.h>

#include "base.h"

struct ScaledGemmSm100 : ScaledGemmBase<256, 4, ClusterShape{.m = 2}> {
  using Math = Role<"mma", RoleShape{.threads = 32, .registers = 40}>;
  using Store = Role<"epilogue", RoleShape{.threads = 256, .registers = 232}>;
  using Team = ClusterRoles<kCluster, Store, Math, Load>;
  using Ring = Link<Team, Load, Pipe, Consumers<Math, Store>, kCluster>;
  using Sums = OutputLink<Team, Math, OutputTilePipeline<2, 256>, Store>;
  using Output = TmaEpilogue<bf16, Store, 1>;  // Two slabs for each warp would not fit.

  struct Smem {
    Sums::Storage sums;
    Output::Storage slabs;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void multiply(Math role, Ring& ring, Sums& sums, const Params& p) {
    const TensorMemoryMma<Ring::SeenBy<Math>> mma;
    for ([[maybe_unused]] const auto tile : Tiles(p.schedule)) {
      for (int k = 0; k < p.a.cols; k += 128)
        mma.start(sums.producer(), ring.consumer(role).acquire());
    }
  }

  TILEPIPE_DEVICE static void store(Store role, Ring& ring, Sums& sums, const Params& p,
                                    Smem& smem) {
    const int warp = row_warp(role.warp);  // It has rows 16 * warp onwards.
    Promotion<Pipe::SFATile, Pipe::SFBTile, Coord{128, 256}, Coord{16, 256}> promotion;
    Output output(p.d, smem.slabs, warp);
    for (const auto tile : Tiles(p.schedule)) {
      RegisterTile<float, 256> total;
      total = 0;
      for (int k = 0; k < p.a.cols; k += 128) {
        auto stage = ring.consumer(role).acquire();
        promotion.load(stage.get_sfa_tile(), stage.get_sfb_tile(), {16 * warp, 0}, k);
        stage.release();
        const auto partial = sums.consumer();
        TILEPIPE_UNROLL
        for (int col = 0; col < 256; col += 32)
          promotion.add(total, 0, col, partial.load_chunk<32>(role.warpgroup(), col));
      }
      output.write(total, tile.origin());
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Sums sums(smem.sums, "sums");
    Team::wire(ring, sums)
        .run([&](Load) { load(ring.producer(), p); },
             [&](Math role) { multiply(role, ring, sums, p); },
             [&](Store role) { store(role, ring, sums, p, smem); });
  }
};
