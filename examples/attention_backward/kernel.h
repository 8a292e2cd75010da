// Attention backward in bf16, for heads of size 128 and any length: dQ, dK and dV from dO and the
// forward pass's O and log-sum-exp. Each tensor is [heads, length, 128].
//
// A block keeps 128 keys, with their dK and dV in registers, and walks the queries 64 at a time. It
// works on the transposed scores, so that P and dS go from registers into the next MMAs. Its part
// of dQ goes to a third role, which adds it to f32 sums by TMA: in any order, or in the order of
// the blocks, which makes every bit repeatable.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

inline constexpr int kHeadSize = 128;
inline constexpr int kQueries = 64;
inline constexpr int kKeys = 128;
inline constexpr float kScale = 0.08838834764831845F;  // 1 / sqrt(128)

template <bool Causal> struct AttentionBackward {
  using KeyTile = SMemTile<bf16, k_major<bf16>(kKeys, kHeadSize)>;
  using QueryTile = SMemTile<bf16, k_major<bf16>(kQueries, kHeadSize)>;
  using StatsTile = SMemTile<float, Layout::row_major(2, kQueries)>;
  using SumTile = SMemTile<float, k_major<float>(kQueries, kHeadSize)>;
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 240}>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 24}>;
  using Add = Role<"add", RoleShape{.threads = 1, .registers = 24}>;
  using Team = Roles<Math, Load, Add>;
  // dK and dV leave through the tiles of K and V.
  using Keys = Link<Team, Load, InputTilePipeline<Payload<KeyTile, KeyTile>, 1>, Writing<Math>>;
  using Queries =
      Link<Team, Load, InputTilePipeline<Payload<QueryTile, QueryTile, StatsTile>, 2>, Math>;
  using Sums = Link<Team, Math, InputTilePipeline<Payload<SumTile>, 1>, Add>;

  struct Params {
    TmaSource<KeyTile> k, v;
    TmaSource<QueryTile> q, d_o;
    TmaSource<StatsTile> stats;
    TmaSink<KeyTile> d_k, d_v;
    TmaSink<SumTile> sums;
    GlobalMatrix<i32> turns;  // [heads, steps]: the blocks that have added to each tile of sums
    bool deterministic;
  };
  struct Smem {
    SMemTileArray<bf16, k_major<bf16>(kKeys, kQueries), 2>::Storage d_scores;
    Keys::Storage keys;
    Queries::Storage queries;
    Sums::Storage sums;
  };
  static constexpr BlockShape kShape = Team::kShape;

  // The queries run backward, so that under a causal mask all blocks start on the same tile.
  struct Work {
    int head, key, first_query, last_query;
  };
  TILEPIPE_DEVICE static Work own_work(const Params& p) {
    const int blocks = ceil_div(p.k.rows, kKeys);
    const int key = isa::block_index() % blocks * kKeys;
    return {isa::block_index() / blocks, key, Causal ? key : 0, (p.k.rows - 1) & -kQueries};
  }

  TILEPIPE_DEVICE static void load(Keys::Producer keys, Queries::Producer queries,
                                   const Params& p) {
    const auto [head, key, first, last] = own_work(p);
    keys.acquire().load(p.k.at(key, 0, head), p.v.at(key, 0, head));
    for (int query = last; query >= first; query -= kQueries)
      queries.acquire().load(p.q.at(query, 0, head), p.d_o.at(query, 0, head),
                             p.stats.at(0, query, head));
  }

  TILEPIPE_DEVICE static void multiply(Math role, Keys::Consumer keys, Queries::Consumer queries,
                                       Sums::Producer sums, const Params& p, Smem& smem) {
    const auto [head, key, first, last] = own_work(p);
    const int own_key = key + role.warp * kWarpRows;
    const auto kept = keys.acquire();
    const auto [k, v] = kept.tiles();
    RegisterTile<float, kHeadSize> d_k, d_v;
    d_k = 0;
    d_v = 0;
    for (int query = last; query >= first; query -= kQueries) {
      auto stage = queries.acquire();
      const auto [q, d_o, stats] = stage.tiles();
      RegisterTile<float, kQueries> s, d_p, d_q;  // Keys by queries; d_q is queries by half a head
      mma_start(s, warpgroup_rows(k, role.warpgroup()), q, false);
      mma_start(d_p, warpgroup_rows(v, role.warpgroup()), d_o, false);
      const auto log_sum = load_col_values<kQueries>(stats, 0);
      mma_wait<1>(s);
      if (Causal && query < key + kKeys) s = triu(s, own_key - query, kMinusInfinity);
      if (key + kKeys > p.k.rows) s = first_rows(s, p.k.rows - own_key, kMinusInfinity);
      s = exp2(s * (kScale * kLog2E) - log_sum);
      const auto delta = load_col_values<kQueries>(stats, 1);
      mma_wait<0>(d_p);
      auto weights = convert<bf16>(s);
      auto d_s = convert<bf16>(s * (d_p - delta));
      const auto shared_d_s = smem.d_scores.view()[query / kQueries % 2];
      store_tile(warp_rows(shared_d_s, role.warp), d_s);
      mma_start(d_v, weights, d_o.transposed(), true);
      role.sync();
      mma_start(d_q, shared_d_s.transposed(), warpgroup_rows(k.transposed(), role.warpgroup()),
                false);
      mma_start(d_k, d_s, q.transposed(), true);
      auto sum = sums.acquire();
      mma_wait<1>(d_q, d_v);
      store_tile(
          sum.template tile<0>().template tile<kWarpRows, 64>(role.warp % 4, role.warpgroup()),
          d_q);
      sum.commit();
      mma_wait<0>(d_k, d_s);
    }
    role.sync();  // The other warpgroup's dQ reads all of K.
    store_tile(warp_rows(k, role.warp), d_k * kScale);
    store_tile(warp_rows(v, role.warp), d_v);
    role.sync();
    if (!role.elect()) return;
    p.d_k.store(k, key, 0, head);
    p.d_v.store(v, key, 0, head);
    p.d_v.wait_read();
  }

  TILEPIPE_DEVICE static void add(Sums::Consumer sums, const Params& p) {
    const auto [head, key, first, last] = own_work(p);
    for (int query = last; query >= first; query -= kQueries) {
      const auto stage = sums.acquire();
      const Turnstile turnstile{p.turns(head, query / kQueries).template as<u32>()};
      if (p.deterministic) turnstile.wait(key / kKeys);
      p.sums.reduce(stage.template tile<0>(), query, 0, head);
      p.sums.wait_read();
      if (p.deterministic) turnstile.pass(key / kKeys);
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    prefetch(p.k, p.v, p.q, p.d_o, p.stats, p.sums);
    Keys keys(smem.keys, "keys");
    Queries queries(smem.queries, "queries");
    Sums sums(smem.sums, "sums");
    Team::wire(keys, queries, sums)
        .run([&](Load) { load(keys.producer(), queries.producer(), p); },
             [&](Math role) {
               multiply(role, keys.consumer(), queries.consumer(), sums.producer(), p, smem);
             },
             [&](Add) { add(sums.consumer(), p); });
  }
};

// Before and after it, a block takes 64 queries of one head.
template <bool Before> struct AroundBackward {
  struct Params {
    GlobalMatrix<const bf16> o, d_o;
    GlobalMatrix<const float> log_sum;  // [heads, length], in base e
    GlobalMatrix<float> stats;  // [heads, 2, length]: that in base 2, and the sums of O * dO
    GlobalMatrix<float> sums;
    GlobalMatrix<i32> turns;
    GlobalMatrix<bf16> d_q;
  };
  struct Smem {};
  static constexpr BlockShape kShape{.threads = 128, .overlaps_previous = true};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const int head = isa::block_index() / p.turns.cols;
    const int step = isa::block_index() % p.turns.cols;
    const int row = step * kQueries + isa::warp_index() * kWarpRows;
    const auto sums = p.sums.window(row, 0, head);
    wait_for_previous_kernel();
    if constexpr (Before) {
      const auto o = load_tile<kHeadSize>(p.o.window(row, 0, head));
      const auto d_o = load_tile<kHeadSize>(p.d_o.window(row, 0, head));
      const RowValues log_sum = load_row_values(p.log_sum.window(head, row).transposed());
      store_values(p.stats.window(0, row, head).transposed(), log_sum * kLog2E);
      store_values(p.stats.window(1, row, head).transposed(), row_sum(o * d_o));
      store_tile(sums, broadcast<RegisterTile<float, kHeadSize>>(0));
      if (isa::thread_index() == 0) p.turns(head, step).store(0);
    } else {
      store_tile(p.d_q.window(row, 0, head), load_tile<kHeadSize>(sums) * kScale);
    }
  }
};

using FullBackward = AttentionBackward<false>;
using CausalBackward = AttentionBackward<true>;
using BeforeBackward = AroundBackward<true>;
using AfterBackward = AroundBackward<false>;
