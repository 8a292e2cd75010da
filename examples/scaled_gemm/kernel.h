// The small GEMM made block-scaled: two more tiles in the payload, and another MMA role.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct ScaledGemm {
  static constexpr ClusterShape kCluster{.m = 2};
  using Pipe = BlockScaledTilePipeline<e4m3, e4m3, float, float, k_major<e4m3>(128, 128),
                                       k_major<e4m3>(256, 128), a_scale_layout(128),
                                       b_scale_layout(256), 4, 4, 1>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 232}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  using Ring = Link<Team, Load, Pipe, Math, kCluster>;
  using Tiles = PersistentTiles<128, 256, kCluster>;
  using Output = TmaEpilogue<bf16, Math>;

  struct Params {
    TmaSource<Pipe::ATile> a;
    TmaSource<Pipe::BTile, kCluster.along_m()> b;
    TmaSource<Pipe::SFATile> a_scales;
    TmaSource<Pipe::SFBTile> b_scales;
    Output::Sink d;
    TileSchedule schedule;
  };
  struct Smem {
    Output::Storage slabs;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void load(Ring::Producer producer, const Params& p) {
    for (const auto tile : Tiles(p.schedule)) {
      const auto [m, n] = tile.origin();
      for (int k = 0; k < p.a.cols; k += 128) {
        producer.acquire().load(p.a.at(m, k), p.b.at(n, k), a_scales_at(p.a_scales, m, k),
                                b_scales_at(p.b_scales, n, k));
      }
    }
  }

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
