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
  static constexpr float kScale = 0.08838834764831845F * kLog2E;  // 1 / sqrt(128), in base 2

  using QueryTile = SMemTile<bf16, k_major<bf16>(kQueries, kHeadSize)>;
  using KeyTile = SMemTile<bf16, k_major<bf16>(kKeys, kHeadSize)>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 24}>;
  using Math = Role<"math", RoleShape{.threads = 256}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  using QueryRing = Link<Team, Load, InputTilePipeline<Payload<QueryTile>, 1>, Math>;
  // K and V are used half a step apart, so each has its own ring and is released on its own.
  using Ring = Link<Team, Load, InputTilePipeline<Payload<KeyTile>, 2>, Math, kCluster>;
  // Wide steps leave room for only one slab of each warp.
  using Output = TmaEpilogue<bf16, Math, kCausal ? 2 : 1>;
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
                                     const Params& p, RegisterTile<float, kHeadSize>& out) {
    RunningSoftmax softmax;
    RegisterTile<float, kKeys> scores;
    RegisterTile<bf16, kKeys> weights;
    auto query = queries.acquire();
    const auto q = mma_operand(query.template tile<0>()).template rows<64>(role.warpgroup());

    auto key = keys.acquire();
    turns.take();
    mma_start(scores, q, key.template tile<0>(), false);
    turns.pass();
    out = 0;
    mma_wait<0>(scores);
    key.release();
    scores = kCausal ? tril(scores, role.warp * kWarpRows, kMinusInfinity)
                     : first_cols(scores, p.k.rows - last_step * kKeys, kMinusInfinity);
    softmax.add(scores, kScale);
    weights = convert<bf16>(scores);

    if (last_step > 0) key = keys.acquire();
    TILEPIPE_NO_UNROLL
    for (int step = last_step; step > 0; --step) {
      turns.take();
      mma_start(scores, q, key.template tile<0>(), false);
      auto value = values.acquire();
      mma_start(out, weights, value.template tile<0>().transposed(), true);
      turns.pass();
      mma_wait<1>(scores);
      key.release();
      const RowValues factor = softmax.add(scores, kScale);
      // Without a branch here, ptxas lifts the wait below above the softmax that should hide it.
      isa::pin(scores.registers);
      if (step > 1) key = keys.acquire();
      mma_wait<0>(out);
      value.release();
      out *= factor;
      weights = convert<bf16>(scores);
    }
    query.release();
    auto value = values.acquire();
    mma_start(out, weights, value.template tile<0>().transposed(), true);
    const RowValues inverse = reciprocal(softmax.total());
    mma_wait<0>(out);
    value.release();
    out *= inverse;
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
                                RegisterTile<float, kHeadSize> out;
                                attend(role, turns, q.consumer(), k.consumer(), v.consumer(),
                                       last_step_of(tile, p), p, out);
                                output.write(out, {{tile * kQueries, 0}, head});
                              }
                              turns.finish();
                              output.finish();
                            });
  }
};

using Attention = AttentionKernel<AttentionConfig{}>;
using PairedAttention = AttentionKernel<AttentionConfig{.cluster = 2}>;
using CausalAttention = AttentionKernel<AttentionConfig{.causal = true}>;
