// A block-scaled FP8 GEMM with everything spelled out: its own arrays, its own arrival counts, and
// two tiles behind each pair of barriers.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct ExplicitGemm {
  static constexpr Layout kTile = k_major<e4m3>(128, 128);
  using Pipe = BlockScaledTilePipeline<e4m3, e4m3, float, float, kTile, kTile, a_scale_layout(128),
                                       b_scale_layout(128), 6, 3, 2>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
  using Math = Role<"math", RoleShape{.threads = 256}>;
  using Tiles = PersistentTiles<128, 128>;
  using Output = TmaEpilogue<bf16, Math, 1>;

  struct Params {
    TmaSource<Pipe::ATile> a, b;
    TmaSource<Pipe::SFATile> a_scales;
    TmaSource<Pipe::SFBTile> b_scales;
    Output::Sink d;
    TileSchedule schedule;
  };
  struct Smem {
    SMemTileArray<e4m3, kTile, 6>::Storage a, b;
    Output::Storage slabs;
    SMemTileArray<float, a_scale_layout(128), 6>::Storage a_scales;
    SMemTileArray<float, b_scale_layout(128), 6>::Storage b_scales;
    SMemArray<SharedMemBarrier, 6>::Storage barriers;
  };
  static constexpr BlockShape kShape = Roles<Math, Load>::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Pipe pipe(smem.barriers.view(), smem.a.view(), smem.b.view(), smem.a_scales.view(),
              smem.b_scales.view());
    if (isa::thread_index() == 0) Pipe::init_barriers(smem.barriers.view().ptr, 1, Math::kWarps);
    const int blocks = ceil_div(p.a.cols, kScaleBlock);
    const auto load = [&](Load role) {
      for (const auto tile : Tiles(p.schedule)) {
        const auto [m, n] = tile.origin();
        for (int block = 0; block < blocks; block += 2) {
          auto stage = pipe.producer(role).acquire();
          for (int j = 0, k = block * kScaleBlock; j < min_of(blocks - block, 2);
               ++j, k += kScaleBlock)
            stage.add(j, p.a.at(m, k), p.b.at(n, k), a_scales_at(p.a_scales, m, k),
                      b_scales_at(p.b_scales, n, k));
          stage.commit();
        }
      }
    };
    Roles<Math, Load>::wire().run(load, [&](Math role) {
      auto consumer = pipe.consumer(role);
      BlockScaledMma mma(consumer);
      Output output(p.d, smem.slabs, role.warp);
      for (const auto tile : Tiles(p.schedule)) {
        for (int block = 0; block < blocks; block += 2)
          mma.multiply(consumer.acquire(), tile.origin(), block, min_of(blocks - block, 2));
        output.write(mma.result(), tile.origin());
      }
      output.finish();
    });
  }
};
