// A small product, D = A * B^T, with a switch for each of several classic mistakes.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

enum class Mistake : u8 {
  kNone,
  kShortLoop,
  kNoCommit,
  kWrongBytes,
  kEarlyRelease,
  kStaleTile,
  kEarlyRead,
  kNoFence,
  kNoSync,
  kNoStoreWait,
};

struct Product {
  static constexpr int kSize = 64;  // Of D, and of each step along K.
  static constexpr int kSteps = 4;
  using Tile = SMemTile<bf16, k_major<bf16>(kSize, kSize)>;
  using Staging = SMemTileArray<float, Layout::row_major(kSize, kSize), 1>;
  using Sums = RegisterTile<float, kSize>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Math = Role<"math", RoleShape{.threads = 128}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile, Tile>, 2>, Math>;

  struct Params {
    TmaSource<Tile> a, b;
    TmaSink<Staging::Tile> d;
    Mistake mistake;
  };
  struct Smem {
    Ring::Storage ring;
    Staging::Storage staging;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void load(const Params& p, Ring::Producer producer) {
    const int steps = p.mistake == Mistake::kShortLoop ? kSteps - 1 : kSteps;
    for (int k = 0; k < steps; ++k) {
      auto stage = producer.acquire();
      // `load` derives the bytes from the tiles, so these come on top.
      if (p.mistake == Mistake::kWrongBytes) isa::mbarrier_expect_tx(stage.barrier().address, 1024);
      if (p.mistake == Mistake::kNoCommit) {
        stage.add(0, p.a.at(0, k * kSize), p.b.at(0, k * kSize));
      } else {
        stage.load(p.a.at(0, k * kSize), p.b.at(0, k * kSize));
      }
    }
  }

  TILEPIPE_DEVICE static void multiply(const Params& p, Ring::Consumer consumer, Sums& sums) {
    for (int k = 0; k < kSteps; ++k) {
      auto stage = consumer.acquire();
      const auto [a, b] = stage.tiles();
      if (p.mistake == Mistake::kStaleTile) stage.release();
      mma_fence(sums);
      mma_async(sums, a, b, k > 0);
      mma_commit();
      if (p.mistake == Mistake::kEarlyRelease) stage.release();
      if (p.mistake == Mistake::kEarlyRead) sums[0] *= 2;
      mma_wait<0>(sums);
    }
  }

  TILEPIPE_DEVICE static void store(const Params& p, Math role, const Sums& sums,
                                    Staging::Tile tile) {
    constexpr int kMathBarrier = 1;
    TILEPIPE_UNROLL
    for (int i = 0; i < Sums::kElements; ++i) {
      const Coord at = Sums::coord(i);
      tile(role.warp * kWarpRows + at.row, at.col).store(sums[i]);
    }
    if (p.mistake != Mistake::kNoFence) isa::fence_proxy_async();
    if (p.mistake != Mistake::kNoSync) isa::bar_sync(kMathBarrier, Math::kThreads);
    if (role.thread() != 0) return;
    p.d.store(tile, 0, 0);
    if (p.mistake != Mistake::kNoStoreWait) isa::tma_store_wait_read<0>();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(p, ring.producer()); },
                         [&](Math role) {
                           Sums sums;
                           multiply(p, ring.consumer(), sums);
                           store(p, role, sums, smem.staging.view()[0]);
                         });
  }
};
