// A user's NVFP4 kernel, from public parts alone. Its stages are groups of two tiles, and its
// scales are plain words in the chunk layout.
#pragma once

#include <tilepipe/pipeline/pipeline.h>
#include <tilepipe/pipeline/sm120/warp_mma.h>

namespace tilepipe::testing {

struct GroupedStages {
  static constexpr EmitterConfig kConfig =
      EmitterConfig{.warp_row_tiles = 32, .warp_col_tiles = 32, .chunk = 64}.with(
          BlockScaleMmaConfig::nvfp4());
  static constexpr Layout kValues = k_major<u8>(64, 32, 32);
  static constexpr Layout kWords = Layout::row_major(1, 64);
  using Pipe = BlockScaledTilePipeline<u8, u8, u32, u32, kValues, kValues, kWords, kWords, 4, 2, 2>;
  using Math = Role<"math", RoleShape{.threads = 128}>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, Pipe, Math>;

  struct Params {
    TmaSource<Pipe::ATile> a;      // [64, K / 2]
    TmaSource<Pipe::BTile> b;      // [64, K / 2]
    TmaSource<Pipe::SFATile> sfa;  // [K / 64, 64]
    TmaSource<Pipe::SFBTile> sfb;  // [K / 64, 64]
    GlobalMatrix<float> d;
    int k_tiles;
  };
  struct Smem {
    Ring::Storage ring;
    DirectEpilogue<float>::Storage none;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void load(Ring::Producer producer, const Params& p) {
    for (int first = 0; first < p.k_tiles; first += 2) {
      auto stage = producer.acquire();
      for (int k = first; k < min_of(first + 2, p.k_tiles); ++k) {
        stage.add(k - first, p.a.at(0, 32 * k), p.b.at(0, 32 * k), p.sfa.at(k, 0), p.sfb.at(k, 0));
      }
      stage.commit();
    }
  }

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, const Params& p, Smem& smem) {
    WarpMma<Ring, kConfig> mma(consumer);
    mma.start(consumer.acquire(), min_of(2, p.k_tiles));
    for (int k = 2; k < p.k_tiles; k += 2) mma.add(consumer.acquire(), min_of(2, p.k_tiles - k));
    DirectEpilogue<float>(p.d, smem.none, consumer.warp()).write(mma.finish(), Coord{});
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};

}  // namespace tilepipe::testing
