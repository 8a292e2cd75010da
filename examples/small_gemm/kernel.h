// D = A * B^T in bf16 on Hopper: persistent, warp-specialized, with B shared by the two blocks of a
// cluster. sm100.h and sm120.h have Blackwell's roles in place of these.
#pragma once

#include "base.h"

struct SmallGemm : SmallGemmBase<256, 4, ClusterShape{.m = 2}> {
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
    DenseMma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    for (const auto tile : Tiles(p.schedule)) {
      mma.start(consumer.acquire());
      for (int k = 64; k < p.a.cols; k += 64) mma.add(consumer.acquire());
      output.write(mma.finish(), tile.origin());
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};
