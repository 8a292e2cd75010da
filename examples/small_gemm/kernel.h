// D = A * B^T in bf16: persistent, warp-specialized, with B shared by the two blocks of a cluster.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct SmallGemm {
  static constexpr ClusterShape kCluster{.m = 2};
  using Pipe = TilePipeline<bf16, bf16, k_major<bf16>(128, 64), k_major<bf16>(256, 64), 4, 4, 1>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 232}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  using Ring = Link<Team, Load, Pipe, Math, kCluster>;
  using Tiles = PersistentTiles<128, 256, kCluster>;
  using Output = TmaEpilogue<bf16, Math>;

  struct Params {
    TmaSource<Pipe::ATile> a;
    TmaSource<Pipe::BTile, kCluster.along_m()> b;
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
      for (int k = 0; k < p.a.cols; k += 64) producer.acquire().load(p.a.at(m, k), p.b.at(n, k));
    }
  }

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
