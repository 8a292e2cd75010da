// The small GEMM on SM120: each of eight warps multiplies 32 x 64 with mma.sync.
#pragma once

#include <tilepipe/pipeline/sm120/warp_mma.h>

#include "base.h"

// SM120 has 99 KB of shared memory, and no multicast.
struct SmallGemmSm120 : SmallGemmBase<128, 2, ClusterShape{}> {
  static constexpr EmitterConfig kWarps{.a_dtype = DType::kBf16,
                                        .b_dtype = DType::kBf16,
                                        .b_transposed = true,
                                        .block_row_warps = 4,
                                        .block_col_warps = 2,
                                        .warp_row_tiles = 32,
                                        .warp_col_tiles = 64,
                                        .chunk = 64};
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 232}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, Pipe, Math>;
  using Output = TmaEpilogue<bf16, Math>;

  struct Smem {
    Output::Storage slabs;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, const Params& p, Smem& smem) {
    WarpMma<Ring, kWarps> mma(consumer);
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
