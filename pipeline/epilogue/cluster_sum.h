// Sums the partial results of a cluster's slices of K, in the order of the slices, so that the bits
// repeat.
//
//   ClusterSum<Team, Math, Mma::Result> sum(smem.partials);  // Wire it with the links.
//   auto& result = mma.finish();
//   if (sum.add(result, consumer.warp())) epilogue.write(...);
//
// Each warp's rows have an owner among the blocks. The others push their registers into the owner's
// shared memory, which costs one trip through the cluster and no barrier over it.
#pragma once

#include <tilepipe/pipeline/barrier.h>
#include <tilepipe/pipeline/cluster.h>
#include <tilepipe/pipeline/registers/register_tile.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/st_async.h>

namespace tilepipe {

// What a `ClusterSum` of tiles of `rows` x `cols` takes in each block.
constexpr int cluster_sum_bytes(int slices, int rows, int cols) {
  return slices == 1 ? 0 : (slices - 1) * (rows / slices) * cols * 4 + 128;
}

// `Result` is a `WarpgroupTile` of f32 or i32.
template <class Team, class Math, class Result, int Slices = Team::kCluster.k> class ClusterSum {
  static_assert(Math::kWarps % Slices == 0, "The slices of K must divide the MMA role's warps.");
  using Chunk = typename Result::Chunk;
  using Word = detail::Select<detail::kSame<typename Chunk::Element, float>, float, u32>;
  static constexpr int kWarpWords = Result::kChunks * Chunk::kElements * kWarpThreads;
  using Words = SMemArray<Word, Math::kWarps / Slices*(Slices - 1) * kWarpWords>;
  // One for each warp: in the owner it says "arrived", and in the others "send the next".
  using Barriers = SMemArray<SharedMemBarrier, Math::kWarps>;

 public:
  // For the kernel's `Smem`.
  struct Storage {
    typename Words::Storage words;
    typename Barriers::Storage barriers;
  };

  // Every thread constructs it, and passes it to `wire` after the links.
  TILEPIPE_DEVICE explicit ClusterSum(Storage& storage)
      : words_(storage.words.view()), barriers_(storage.barriers.view()) {}

  // Every warp of the role calls it, in every block. It is true in the block that owns this warp's
  // rows, where `result` then is the sum.
  TILEPIPE_DEVICE bool add(Result& result, int warp, Site site = Site::here()) {
    constexpr ClusterShape kCluster = Team::kCluster;
    const int rank = kCluster.rank_of_block(isa::block_index());
    const int slice = kCluster.slice(rank);
    const int owner = warp & (Slices - 1);
    constexpr int kSliceBlocks = kCluster.m * kCluster.n;
    const auto rank_of = [&](int other) { return rank + (other - slice) * kSliceBlocks; };
    const MbarPtr barrier = barriers_[warp];
    const u32 round = rounds_++;
    if (slice != owner) {
      if (round > 0) barrier->wait((round - 1) & 1, site);
      send(result, slot(warp, slice).in_block(rank_of(owner), site),
           isa::mapa(barrier.address, rank_of(owner), site), site);
      return false;
    }
    // The lanes have finished reading the round before.
    isa::sync_warp(site);
    if (isa::elect_one(site)) {
      barrier->expect_bytes((Slices - 1) * kWarpWords * 4, site);
      for (int i = 1; i < Slices && round > 0; ++i)
        barrier->arrive_cluster(rank_of((owner + i) & (Slices - 1)), 1, site);
    }
    barrier->wait_cluster(round & 1, site);
    gather(result, warp, site);
    return true;
  }

  // For `wire`.
  TILEPIPE_DEVICE void initialise() const {
    for (int warp = 0; warp < Math::kWarps; ++warp) {
      barriers_[warp]->init(1);
      barriers_[warp]->name({"cluster sum", "partials", warp, Math::name()});
    }
  }
  template <class Role> constexpr void finish(Role /*role*/) const {}

 private:
  // This lane's first word of what `slice` sends for `warp`.
  TILEPIPE_DEVICE SharedPtr<Word> slot(int warp, int slice) const {
    const int sender = (slice - warp - 1) & (Slices - 1);
    return words_.ptr +
           ((warp / Slices * (Slices - 1) + sender) * kWarpWords + isa::lane_index() * 4);
  }

  // Calls `visit(registers, first, offset in a slot)` for every four registers.
  template <class F> TILEPIPE_DEVICE static void for_each_quad(Result& result, F visit) {
    TILEPIPE_UNROLL
    for (int i = 0; i < Result::kChunks * Chunk::kElements; i += 4)
      visit(result.chunks[i / Chunk::kElements].registers, i % Chunk::kElements, i * kWarpThreads);
  }

  TILEPIPE_DEVICE static void send(Result& result, ClusterPtr<Word> to, u32 barrier, Site site) {
    for_each_quad(result, [&](auto& own, int i, int offset) {
      isa::st_async(to + offset, {{own[i], own[i + 1], own[i + 2], own[i + 3]}}, barrier, site);
    });
  }

  TILEPIPE_DEVICE void gather(Result& result, int warp, Site site) const {
    for_each_quad(result, [&](auto& own, int i, int offset) {
      Vector<Word, 4> sum{};
      TILEPIPE_UNROLL
      for (int slice = 0; slice < Slices; ++slice) {
        // Two terms commute, so the owner's may always come first.
        const int from = Slices == 2 ? (warp + slice) & 1 : slice;
        Vector<Word, 4> part{{own[i], own[i + 1], own[i + 2], own[i + 3]}};
        if (Slices == 2 ? slice == 1 : from != (warp & (Slices - 1)))
          part = (slot(warp, from) + offset).template load<4>(site);
        TILEPIPE_UNROLL
        for (int j = 0; j < 4; ++j) sum[j] = slice == 0 ? part[j] : plus(sum[j], part[j]);
      }
      TILEPIPE_UNROLL
      for (int j = 0; j < 4; ++j) own[i + j] = sum[j];
    });
  }
  TILEPIPE_DEVICE static float plus(float a, float b) { return isa::add_rn(a, b); }
  TILEPIPE_DEVICE static u32 plus(u32 a, u32 b) { return a + b; }

  Words words_;
  Barriers barriers_;
  u32 rounds_ = 0;
};

// With one slice there is nothing to do.
template <class Team, class Math, class Result> class ClusterSum<Team, Math, Result, 1> {
 public:
  struct Storage {};

  constexpr explicit ClusterSum(Storage& /*none*/) {}
  constexpr bool add(Result& /*result*/, int /*warp*/) const { return true; }
  constexpr void initialise() const {}
  template <class Role> constexpr void finish(Role /*role*/) const {}
};

}  // namespace tilepipe
