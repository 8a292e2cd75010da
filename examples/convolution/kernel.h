// A 3 x 3 convolution with a padding of 1, as an implicit GEMM in bf16. Images are [N, H, W, C] and
// filters [K, 9, C]. A tile's rows are 16 x 16 pixels; each tap loads them shifted, and TMA's zeros
// outside the image are the padding.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct Convolution {
  static constexpr int kSide = 16;
  using Pipe = TilePipeline<bf16, bf16, k_major<bf16>(256, 64), k_major<bf16>(128, 64), 3, 3, 1>;
  using Staging = SMemTileArray<bf16, k_major<bf16>(256, 128), 1>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
  using Math = Role<"math", RoleShape{.threads = 256}>;
  using Ring = Link<Roles<Math, Load>, Load, Pipe, Math>;
  using Tiles = PersistentTiles<1, 128>;  // Patches of pixels, by filters

  struct Params {
    TmaTensorSource<Pipe::ATile, 1, kSide, kSide> x;
    TmaTensorSource<Pipe::BTile, 128, 1> filters;
    TmaTensorSink<Staging::Tile, 1, kSide, kSide> y;
    TileSchedule schedule;
    int down, across;  // Patches of an image
  };
  struct Smem {
    Staging::Storage out;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Roles<Math, Load>::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int steps = 9 * ceil_div(p.x.shape[3], 64);
    const auto for_each_tile = [&](auto work) {
      for (const auto tile : Tiles(p.schedule)) {
        const auto [patch, filter] = tile.origin();
        work(patch / p.across / p.down, patch / p.across % p.down * kSide, patch % p.across * kSide,
             filter);
      }
    };
    Ring ring(smem.ring, "operands");
    const auto load = [&](Load) {
      for_each_tile([&](int n, int y, int x, int filter) {
        for (int step = 0, tap = 0, c = 0; step < steps; tap = ++step % 9, c = step / 9 * 64)
          ring.producer().acquire().load(p.x.at({n, y + tap / 3 - 1, x + tap % 3 - 1, c}),
                                         p.filters.at({filter, tap, c}));
      });
    };
    Roles<Math, Load>::wire(ring).run(load, [&](Math role) {
      DenseMma mma(ring.consumer());
      for_each_tile([&](int n, int y, int x, int filter) {
        mma.start(ring.consumer().acquire());
        for (int step = 1; step < steps; ++step) mma.add(ring.consumer().acquire());
        p.y.wait_read();
        role.sync();
        store_tile(smem.out.view()[0], mma.finish(), role.warp);
        role.sync();
        if (role.elect()) p.y.store(smem.out.view()[0], {n, y, x, filter});
      });
      p.y.wait_read();
    });
  }
};
