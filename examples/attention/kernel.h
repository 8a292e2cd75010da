// Attention forward: O = softmax(Q * K^T / sqrt(128)) * V, in bf16, for heads of size 128 and any
// sequence length. Each tensor is [heads, length, 128].
//
// A block takes 128 queries, and walks the keys 128 at a time with a running softmax. The softmax
// of one step is hidden twice: behind the same warpgroup's P * V of the step before, and behind the
// other warpgroup's turn on the tensor cores.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

// The largest score of each row so far, and the sum of the weights relative to it.
class RunningSoftmax {
 public:
  // Turns scores into weights. Returns the factor for what was summed under the old maximum.
  TILEPIPE_DEVICE RowValues add(RegisterTile<float, 128>& scores) {
    // 1 / sqrt(128), and the change from base e to base 2.
    constexpr float kScale = 0.08838834764831845F * 1.4426950408889634F;
    const RowValues largest = row_max(scores, largest_);
    RowValues factor;
    RowValues shift;
    TILEPIPE_UNROLL
    for (int row = 0; row < 2; ++row) {
      factor[row] = isa::ex2_approx((largest_[row] - largest[row]) * kScale);
      shift[row] = -largest[row] * kScale;
      sum_[row] *= factor[row];
    }
    map(scores, shift,
        [](float x, float by) { return isa::ex2_approx(isa::fma_rn(x, kScale, by)); });
    largest_ = largest;
    sum_ = reduce_own(scores, sum_, Plus{});
    return factor;
  }

  TILEPIPE_DEVICE RowValues inverse_sum() const {
    const RowValues sum = reduce_shared(sum_, Plus{});
    return {{isa::rcp_approx(sum[0]), isa::rcp_approx(sum[1])}};
  }

 private:
  RowValues largest_{{kMinusInfinity, kMinusInfinity}};
  RowValues sum_{};
};

struct Attention {
  static constexpr int kBlock = 128;  // Queries of a block, keys of a step, and the head size.
  using Tile = SMemTile<bf16, k_major<bf16>(kBlock, kBlock)>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 24}>;
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 240}>;
  using Team = Roles<Math, Load>;
  using QueryRing = Link<Team, Load, InputTilePipeline<Payload<Tile>, 1>, Math>;
  // K and V are used half a step apart, so each has its own ring and is released on its own.
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile>, 2>, Math>;
  using Output = TmaEpilogue<bf16, Math, 1>;

  struct Params {
    TmaSource<Tile> q, k, v;
    Output::Sink o;
    bool causal;
  };
  struct Smem {
    Output::Storage slabs;
    QueryRing::Storage q;
    Ring::Storage k, v;
  };
  static constexpr BlockShape kShape = Team::kShape;
  static constexpr int blocks(const Params& p) { return p.q.batches * ceil_div(p.q.rows, kBlock); }

  struct Work {
    int head;
    int first_query;
    int last_step;  // The steps run backward, so that only the first needs a mask.
  };

  // A head's blocks run together, to share its K and V in L2, and its longest first.
  TILEPIPE_DEVICE static Work work_of(const Params& p) {
    const int steps = ceil_div(p.q.rows, kBlock);
    const int own = steps - 1 - isa::block_index() % steps;
    return {isa::block_index() / steps, own * kBlock, p.causal ? own : steps - 1};
  }

  TILEPIPE_DEVICE static void load(QueryRing::Producer queries, Ring::Producer keys,
                                   Ring::Producer values, const Params& p) {
    const auto [head, first_query, last_step] = work_of(p);
    queries.acquire().load(p.q.at(first_query, 0, head));
    keys.acquire().load(p.k.at(last_step * kBlock, 0, head));
    for (int step = last_step; step >= 0; --step) {
      if (step > 0) keys.acquire().load(p.k.at((step - 1) * kBlock, 0, head));
      values.acquire().load(p.v.at(step * kBlock, 0, head));
    }
  }

  TILEPIPE_DEVICE static void attend(Math role, QueryRing::Consumer queries, Ring::Consumer keys,
                                     Ring::Consumer values, const Params& p, Smem& smem) {
    const Work work = work_of(p);
    Turns turns(role);
    RunningSoftmax softmax;
    RegisterTile<float, kBlock> scores;
    RegisterTile<bf16, kBlock> weights;
    WarpgroupTile<float, 64, kBlock> result;
    auto& out = result.chunks[0];
    const auto query_stage = queries.acquire();
    const auto q = mma_operand(query_stage.tile<0>()).rows<64>(role.warp / 4);

    const auto start_scores = [&](const Ring::Consumer::Stage& stage) {
      mma_fence(scores);
      mma_async(scores, q, stage.tile<0>(), false);
      mma_commit();
    };
    const auto start_output = [&](const Ring::Consumer::Stage& value) {
      mma_fence(out, weights);
      mma_async(out, weights, value.tile<0>().transposed(), true);
      mma_commit();
    };

    auto key = keys.acquire();
    turns.take();
    start_scores(key);
    turns.pass();
    map(out, [](float /*unset*/, Coord /*at*/) { return 0.0F; });
    mma_wait<0>(scores);
    key.release();
    const int keys_left = p.k.rows - work.last_step * kBlock;
    const int diagonal = p.causal ? role.warp * kWarpRows : kBlock;
    map(scores, [&](float x, Coord at) {
      return at.col < keys_left && at.col <= diagonal + at.row ? x : kMinusInfinity;
    });
    softmax.add(scores);
    weights = convert<bf16>(scores);

    if (work.last_step > 0) key = keys.acquire();
    TILEPIPE_NO_UNROLL
    for (int step = work.last_step; step > 0; --step) {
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
    const auto last_value = values.acquire();
    start_output(last_value);
    turns.finish();
    const RowValues inverse = softmax.inverse_sum();
    mma_wait<0>(out);
    map(out, inverse, Times{});

    Output output(p.o, smem.slabs, role.warp);
    output.write(result, {{work.first_query, 0}, work.head});
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    prefetch(p.q, p.k, p.v, p.o);
    QueryRing q(smem.q, "queries");
    Ring k(smem.k, "keys");
    Ring v(smem.v, "values");
    Team::wire(q, k, v).run(
        [&](Load) { load(q.producer(), k.producer(), v.producer(), p); },
        [&](Math role) { attend(role, q.consumer(), k.consumer(), v.consumer(), p, smem); });
  }
};
