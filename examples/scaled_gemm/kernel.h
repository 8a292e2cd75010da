// The small GEMM made block-scaled: two more tiles in the payload (base.h), and another MMA role.
// This is Hopper's; sm100.h and sm120.h have Blackwell's.
#pragma once

#include "base.h"

struct ScaledGemm : ScaledGemmBase<256, 4, ClusterShape{.m = 2}> {
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 232}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  using Ring = Link<Team, Load, Pipe, Math, kCluster>;
  using Output = TmaEpilogue<bf16, Math>;

  struct Smem {
    Output::Storage slabs;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, const Params& p, Smem& smem) {
    BlockScaledMma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    for (const auto tile : Tiles(p.schedule)) {
      const Coord origin = tile.origin();
      mma.multiply(consumer.acquire(), origin, 0);
      for (int k = 1; k * 128 < p.a.cols; ++k) mma.multiply(consumer.acquire(), origin, k);
      output.write(mma.result(), origin);
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};
