// A product by a cluster of SM100's blocks, from public parts. Its stages are groups of two tiles.
#pragma once

#include <tilepipe/pipeline/epilogue/epilogue.h>
#include <tilepipe/pipeline/schedule/scheduler.h>
#include <tilepipe/pipeline/sm100/output_pipeline.h>
#include <tilepipe/pipeline/sm100/tensor_memory_mma.h>

namespace tilepipe::testing {

struct ClusterCase {
  ClusterShape cluster;
  bool pairs = false;
  bool scaled = false;  // MXFP8, or else bf16.
  int n = 256;          // The columns of an MMA.
};

template <ClusterCase C> struct ClusterProduct {
  static constexpr ClusterShape kCluster = C.cluster;
  static constexpr int kBlocks = C.pairs ? 2 : 1;
  static constexpr int kDepth = C.scaled ? 128 : 64;
  static constexpr int kScaleBlock = 32;
  using Element = detail::Select<C.scaled, e4m3, bf16>;
  static constexpr Layout kA = k_major<Element>(128, kDepth);
  static constexpr Layout kB = k_major<Element>(C.n / kBlocks, kDepth);
  static constexpr Layout kScalesA = scale_factor_layout(128, 4);
  static constexpr Layout kScalesB = stacked_scale_layout(round_up(C.n, 128), 4);
  using A = SMemTile<Element, kA>;
  using B = SMemTile<Element, kB>;
  using Sfa = SMemTile<ue8m0, kScalesA>;
  using Sfb = SMemTile<ue8m0, kScalesB>;
  using Pipe =
      InputTilePipeline<detail::Select<C.scaled, Payload<A, B, Sfa, Sfb>, Payload<A, B>>, 2, 2>;

  using Store = Role<"epilogue", RoleShape{128}>;
  using Math = Role<"mma", RoleShape{32}>;
  using Load = Role<"load", RoleShape{C.scaled ? 32 : 1}>;
  using Team = ClusterRoles<kCluster, Store, Math, Load>;
  static constexpr ClusterShape kSharedBy = kCluster.size() > kBlocks ? kCluster : ClusterShape{};
  using Ring = Link<Team, Load, Pipe, detail::Select<C.pairs, Paired<Math>, Math>, kSharedBy>;
  using Sums = OutputLink<Team, Math, OutputTilePipeline<(C.scaled ? 1 : 2), C.n, kBlocks>, Store,
                          scale_columns<Ring>()>;
  using Tiles = PersistentTiles<128, C.n, kCluster>;

  struct Params {
    TmaSource<A, kCluster.along_n()> a;
    TmaSource<B, (C.pairs ? Multicast{} : kCluster.along_m())> b;
    StridedSource<Sfa> sfa;
    StridedSource<Sfb> sfb;
    GlobalMatrix<float> d;
    TileSchedule schedule;
  };
  struct Smem {
    typename Ring::Storage ring;
    typename Sums::Storage sums;
    DirectEpilogue<float>::Storage none;
  };
  static constexpr BlockShape kShape = Team::kShape;

  // Of the group that starts at column `k`.
  static constexpr int members(const Params& p, int k) { return p.a.cols - k > kDepth ? 2 : 1; }

  TILEPIPE_DEVICE static void load(typename Ring::Producer producer, const Params& p) {
    const int own_half = isa::block_index() % kBlocks * B::kRows;
    for (const auto tile : Tiles(p.schedule)) {
      const auto [m, n] = tile.origin();
      for (int first = 0; first < p.a.cols; first += 2 * kDepth) {
        auto stage = producer.acquire();
        for (int j = 0, k = first; j < members(p, first); ++j, k += kDepth) {
          if constexpr (C.scaled) {
            stage.add(j, p.a.at(m, k), p.b.at(n + own_half, k), p.sfa.at(m, k / kScaleBlock),
                      p.sfb.at(n, k / kScaleBlock));
          } else {
            stage.add(j, p.a.at(m, k), p.b.at(n + own_half, k));
          }
        }
        stage.commit();
      }
    }
  }

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, Sums& sums,
                                       const Params& p) {
    const TensorMemoryMma<Ring> mma(sums.spare_columns());
    for ([[maybe_unused]] const auto tile : Tiles(p.schedule)) {
      const auto accumulator = sums.producer();
      mma.start(accumulator, consumer.acquire(), members(p, 0));
      for (int k = 2 * kDepth; k < p.a.cols; k += 2 * kDepth)
        mma.add(accumulator, consumer.acquire(), members(p, k));
    }
  }

  TILEPIPE_DEVICE static void store(Store role, Sums& sums, const Params& p, Smem& smem) {
    DirectEpilogue<float> output(p.d, smem.none, role.warp);
    for (const auto tile : Tiles(p.schedule)) {
      const auto accumulator = sums.consumer();
      TILEPIPE_NO_UNROLL
      for (int col = 0; col < C.n; col += 16)
        output.write(accumulator.template load<16>(col), tile.origin() + Coord{0, col});
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Sums sums(smem.sums, "sums");
    Team::wire(ring, sums)
        .run([&](Load) { load(ring.producer(), p); },
             [&](Math) { multiply(ring.consumer(), sums, p); },
             [&](Store role) { store(role, sums, p, smem); });
  }
};

using DensePair = ClusterProduct<ClusterCase{.cluster = {2, 1}, .pairs = true}>;
using ScaledPair = ClusterProduct<ClusterCase{.cluster = {2, 1}, .pairs = true, .scaled = true}>;
using TwoPairs = ClusterProduct<ClusterCase{.cluster = {2, 2}, .pairs = true, .n = 32}>;
using FourUnpaired = ClusterProduct<ClusterCase{.cluster = {2, 2}, .n = 32}>;

}  // namespace tilepipe::testing
