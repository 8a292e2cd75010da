// The small GEMM on SM100: one warp issues MMAs into tensor memory, and four store the tile before.
#pragma once

#include <tilepipe/pipeline/sm100/output_pipeline.h>
#include <tilepipe/pipeline/sm100/tensor_memory_mma.h>

#include "base.h"

struct SmallGemmSm100 : SmallGemmBase<256, 4, ClusterShape{.m = 2}> {
  using Math = Role<"mma", RoleShape{.threads = 32, .registers = 40}>;
  using Store = Role<"epilogue", RoleShape{.threads = 128}>;
  using Team = ClusterRoles<kCluster, Store, Math, Load>;
  using Ring = Link<Team, Load, Pipe, Math, kCluster>;
  using Sums = OutputLink<Team, Math, OutputTilePipeline<2, 256>, Store>;
  using Output = TmaEpilogue<bf16, Store>;

  struct Smem {
    Sums::Storage sums;
    Output::Storage slabs;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, Sums& sums, const Params& p) {
    const TensorMemoryMma<Ring> tensor_cores;
    for ([[maybe_unused]] const auto tile : Tiles(p.schedule)) {
      auto mma = tensor_cores.into(sums.producer());
      mma.start(consumer.acquire());
      for (int k = 64; k < p.a.cols; k += 64) mma.add(consumer.acquire());
      mma.finish();
    }
  }

  TILEPIPE_DEVICE static void store(Store role, Sums& sums, const Params& p, Smem& smem) {
    Output output(p.d, smem.slabs, role.warp);
    for (const auto tile : Tiles(p.schedule)) {
      const auto accumulator = sums.consumer();
      for (int col = 0; col < 256; col += 64)
        output.write(accumulator.load<64>(col), tile.origin() + Coord{0, col});
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Sums sums(smem.sums, "sums");
    Team::wire(ring, sums)
        .run([&](Load) { load(ring.producer(), p); },
             [&](Math) { multiply(ring.consumer(), sums, p); },
             [&](Store role) { store(role, sums, p, smem); });
  }
};
