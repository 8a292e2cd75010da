// The first half of a gated MLP in one kernel: H = silu(X * Gate^T) * (X * Up^T), in bf16.
//
// Each stage holds one tile of X and two of weights, so the MMA role keeps two sums, and neither
// product ever reaches memory.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

// x * sigmoid(x), through one special-function instruction.
TILEPIPE_DEVICE float silu(float x) {
  return isa::fma_rn(0.5F * x, isa::tanh_approx(0.5F * x), 0.5F * x);
}

struct GatedMlp {
  static constexpr ClusterShape kCluster{.m = 2};
  static constexpr int kDepth = 64;
  using Tile = SMemTile<bf16, k_major<bf16>(128, kDepth)>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 232}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile, Tile, Tile>, 4>, Math, kCluster>;
  using Tiles = PersistentTiles<128, 128, kCluster>;
  using Output = TmaEpilogue<bf16, Math>;

  struct Params {
    TmaSource<Tile> x;
    TmaSource<Tile, kCluster.along_m()> gate, up;
    Output::Sink h;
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
      for (int k = 0; k < p.x.cols; k += kDepth) {
        producer.acquire().load(p.x.at(m, k), p.gate.at(n, k), p.up.at(n, k));
      }
    }
  }

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, const Params& p, Smem& smem) {
    DenseMma mma(consumer);
    Output output(p.h, smem.slabs, consumer.warp());
    DeferredTile<Output, DenseMma<Ring>::Result> previous(output);
    for (const auto tile : Tiles(p.schedule)) {
      mma.start(consumer.acquire());
      previous.write_all();  // While the first MMAs run.
      TILEPIPE_NO_UNROLL
      for (int k = kDepth; k < p.x.cols; k += kDepth) mma.add(consumer.acquire());
      auto& gate = mma.finish();
      map(gate.chunks[0], mma.result(1).chunks[0], [](float g, float up) { return silu(g) * up; });
      previous.hold(gate, tile.origin());
    }
    previous.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    prefetch(p.x, p.gate, p.up, p.h);
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};
