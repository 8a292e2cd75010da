// What the block-scaled GEMM has on every architecture: its payload, its params and its load role.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

// A block's tile of D is 128 x N.
template <int N, int Stages, ClusterShape Cluster> struct ScaledGemmBase {
  static constexpr ClusterShape kCluster = Cluster;
  using Pipe = BlockScaledTilePipeline<e4m3, e4m3, float, float, k_major<e4m3>(128, 128),
                                       k_major<e4m3>(N, 128), a_scale_layout(128),
                                       b_scale_layout(N), Stages, Stages, 1>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
  using Tiles = PersistentTiles<128, N, kCluster>;

  struct Params {
    TmaSource<typename Pipe::ATile> a;
    TmaSource<typename Pipe::BTile, kCluster.along_m()> b;
    TmaSource<typename Pipe::SFATile> a_scales;
    TmaSource<typename Pipe::SFBTile> b_scales;
    TmaSink<SMemTile<bf16, slab_layout(sizeof(bf16))>> d;
    TileSchedule schedule;
  };

  TILEPIPE_DEVICE static void load(auto producer, const Params& p) {
    for (const auto tile : Tiles(p.schedule)) {
      const auto [m, n] = tile.origin();
      for (int k = 0; k < p.a.cols; k += 128) {
        producer.acquire().load(p.a.at(m, k), p.b.at(n, k), a_scales_at(p.a_scales, m, k),
                                b_scales_at(p.b_scales, n, k));
      }
    }
  }
};
