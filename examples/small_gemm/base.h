// What the small GEMM has on every architecture: its payload, its params and its load role.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

// A block's tile of D is 128 x N.
template <int N, int Stages, ClusterShape Cluster> struct SmallGemmBase {
  static constexpr ClusterShape kCluster = Cluster;
  using Pipe =
      TilePipeline<bf16, bf16, k_major<bf16>(128, 64), k_major<bf16>(N, 64), Stages, Stages, 1>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
  using Tiles = PersistentTiles<128, N, kCluster>;

  struct Params {
    TmaSource<typename Pipe::ATile> a;
    TmaSource<typename Pipe::BTile, kCluster.along_m()> b;
    TmaSink<SMemTile<bf16, slab_layout(sizeof(bf16))>> d;
    TileSchedule schedule;
  };

  TILEPIPE_DEVICE static void load(auto producer, const Params& p) {
    for (const auto tile : Tiles(p.schedule)) {
      const auto [m, n] = tile.origin();
      for (int k = 0; k < p.a.cols; k += 64) producer.acquire().load(p.a.at(m, k), p.b.at(n, k));
    }
  }
};
