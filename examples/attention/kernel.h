// Attention forward: O = softmax(Q * K^T / sqrt(128)) * V, in bf16, for heads of size 128 and any
// sequence length. Each tensor is [heads, length, 128].
//
// A block takes one tile of 128 queries after another, and for each walks the keys in steps with a
// running softmax. The softmax of one step is hidden twice: behind the same warpgroup's P * V of
// the step before, and behind the other warpgroup's turn on the tensor cores. The next tile's Q and
// K load while this one's output is finished and written.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

#include "order.h"
#include "softmax.h"

using namespace tilepipe;

struct AttentionConfig {
  bool causal = false;
  int cluster = 1;  // Blocks with adjacent tiles, which each fetch a slice of K and V for all.
};

template <AttentionConfig Config> struct AttentionKernel {
  static_assert(
      !Config.causal || Config.cluster == 1,
      "Causal tiles end at different keys, so they cannot share steps: use a cluster of 1.");
  static constexpr bool kCausal = Config.causal;
  static constexpr int kHeadSize = 128;
  static constexpr int kQueries = 128;
  // A causal step is square, so that the diagonal crosses only one. Any other is as wide as shared
  // memory allows, since each step pays once for its barriers and for rescaling the output.
  static constexpr int kKeys = kCausal ? kQueries : 176;
  static constexpr ClusterShape kCluster{.m = Config.cluster};
  // Named, since g++ 12 fails on a call as the argument of an alias template.
  static constexpr Layout kQueryLayout = k_major<bf16>(kQueries, kHeadSize);
  static constexpr Layout kKeyLayout = k_major<bf16>(kKeys, kHeadSize);

  using QueryTile = SMemTile<bf16, kQueryLayout>;
  using KeyTile = SMemTile<bf16, kKeyLayout>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 24}>;
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 240}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  using QueryRing = Link<Team, Load, InputTilePipeline<Payload<QueryTile>, 1>, Math>;
  // K and V are used half a step apart, so each has its own ring and is released on its own.
  using Ring = Link<Team, Load, InputTilePipeline<Payload<KeyTile>, 2>, Math, kCluster>;
  // Wide steps leave room for only one slab of each warp.
  using Output = TmaEpilogue<bf16, Math, kCausal ? 2 : 1>;
  using Result = WarpgroupTile<float, 64, kHeadSize>;
  using Tiles = OwnTiles<Config.cluster>;

  struct Params {
    TmaSource<QueryTile> q;
    TmaSource<KeyTile, kCluster.along_m()> k, v;
    Output::Sink o;
    TileOrder order;
  };
  struct Smem {
    Output::Storage slabs;
    QueryRing::Storage q;
    Ring::Storage k, v;
  };
  static constexpr BlockShape kShape = Team::kShape;

  // The steps run backward, so that only the first needs a mask.
  static constexpr int last_step_of(int tile, const Params& p) {
    return kCausal ? tile : (p.k.rows - 1) / kKeys;
  }

  TILEPIPE_DEVICE static void load(QueryRing::Producer queries, Ring::Producer keys,
                                   Ring::Producer values, const Params& p) {
    for (const auto [head, tile] : Tiles{p.order}) {
      const int last_step = last_step_of(tile, p);
      // K first: its stage is free a step before Q's.
      keys.acquire().load(p.k.at(last_step * kKeys, 0, head));
      queries.acquire().load(p.q.at(tile * kQueries, 0, head));
      for (int step = last_step; step >= 0; --step) {
        if (step > 0) keys.acquire().load(p.k.at((step - 1) * kKeys, 0, head));
        values.acquire().load(p.v.at(step * kKeys, 0, head));
      }
    }
  }

  // One tile of queries, whose result is left in `out`.
  TILEPIPE_DEVICE static void attend(Math role, const Turns& turns, QueryRing::Consumer queries,
                                     Ring::Consumer keys, Ring::Consumer values, int last_step,
                                     const Params& p, Result::Chunk& out) {
    RunningSoftmax softmax;
    RegisterTile<float, kKeys> scores;
    RegisterTile<bf16, kKeys> weights;
    auto query = queries.acquire();
    const auto q = mma_operand(query.template tile<0>()).template rows<64>(role.warp / 4);

    const auto start_scores = [&](const auto& key) {
      mma_fence(scores);
      mma_async(scores, q, key.template tile<0>(), false);
      mma_commit();
    };
    const auto start_output = [&](const auto& value) {
      mma_fence(out, weights);
      mma_async(out, weights, value.template tile<0>().transposed(), true);
      mma_commit();
    };

    auto key = keys.acquire();
    turns.take();
    start_scores(key);
    turns.pass();
    map(out, [](float /*unset*/, Coord /*at*/) { return 0.0F; });
    mma_wait<0>(scores);
    key.release();
    map(scores, [&](float x, Coord at) {
      const bool seen = kCausal ? at.col <= role.warp * kWarpRows + at.row
                                : at.col < p.k.rows - last_step * kKeys;
      return seen ? x : kMinusInfinity;
    });
    softmax.add(scores);
    weights = convert<bf16>(scores);

    if (last_step > 0) key = keys.acquire();
    TILEPIPE_NO_UNROLL
    for (int step = last_step; step > 0; --step) {
      turns.take();
      start_scores(key);
      auto value = values.acquire();
      start_output(value);
      turns.pass();
      mma_wait<1>(scores);
      key.release();
      const RowValues factor = softmax.add(scores);
      // Without a branch here, ptxas lifts the wait below above the softmax that should hide it.
      isa::pin(scores.registers);
      if (step > 1) key = keys.acquire();
      mma_wait<0>(out);
      value.release();
      map(out, factor, Times{});
      weights = convert<bf16>(scores);
    }
    query.release();
    auto value = values.acquire();
    start_output(value);
    const RowValues inverse = softmax.inverse_sum();
    mma_wait<0>(out);
    value.release();
    map(out, inverse, Times{});
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    prefetch(p.q, p.k, p.v, p.o);
    QueryRing q(smem.q, "queries");
    Ring k(smem.k, "keys");
    Ring v(smem.v, "values");
    Team::wire(q, k, v).run([&](Load) { load(q.producer(), k.producer(), v.producer(), p); },
                            [&](Math role) {
                              const Turns turns(role);
                              Output output(p.o, smem.slabs, role.warp);
                              for (const auto [head, tile] : Tiles{p.order}) {
                                Result result;
                                attend(role, turns, q.consumer(), k.consumer(), v.consumer(),
                                       last_step_of(tile, p), p, result.chunks[0]);
                                output.write(result, {{tile * kQueries, 0}, head});
                              }
                              turns.finish();
                              output.finish();
                            });
  }
};

using Attention = AttentionKernel<AttentionConfig{}>;
using PairedAttention = AttentionKernel<AttentionConfig{.cluster = 2}>;
using CausalAttention = AttentionKernel<AttentionConfig{.causal = true}>;
