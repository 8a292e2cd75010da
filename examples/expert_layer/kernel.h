// The small kernels around an expert layer's products. A block is one warp. Token t's k-th choice
// of an expert has the number t * top_k + k.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/runtime/isa/approximate.h>
#include <tilepipe/runtime/isa/arithmetic.h>

using namespace tilepipe;

template <class T> TILEPIPE_DEVICE T warp_sum(T value) {
  TILEPIPE_UNROLL
  for (int mask = 1; mask < kWarpThreads; mask *= 2) value += isa::shfl_xor(value, mask);
  return value;
}

// For each token: its top_k experts, and their softmax weights, scaled to a sum of 1.
struct Route {
  struct Params {
    GlobalMatrix<const float> logits;  // [tokens, experts]
    GlobalMatrix<i32> experts;         // [choices]
    GlobalMatrix<float> weights;       // [choices]
    int top_k;                         // At most a warp.
  };
  struct Smem {};

  static constexpr float kLowest = -0x1.fffffep127F;
  struct Candidate {
    float logit;
    int expert;

    constexpr bool beats(Candidate other) const {
      return logit > other.logit || (logit == other.logit && expert < other.expert);
    }
  };

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 item, Smem& /*smem*/) {
    const int token = static_cast<int>(item);
    const int lane = isa::lane_index();
    Candidate last{};
    Candidate mine{};  // Lane k keeps the k-th.
    for (int k = 0; k < p.top_k; ++k) {
      Candidate best{kLowest, p.logits.cols};
      for (int expert = lane; expert < p.logits.cols; expert += kWarpThreads) {
        // NaN becomes the lowest logit, so that even a bad token chooses experts that exist.
        const Candidate next{isa::max(p.logits(token, expert).load(), kLowest), expert};
        if ((k == 0 || last.beats(next)) && next.beats(best)) best = next;
      }
      for (int mask = 1; mask < kWarpThreads; mask *= 2) {
        const Candidate other{isa::shfl_xor(best.logit, mask), isa::shfl_xor(best.expert, mask)};
        if (other.beats(best)) best = other;
      }
      last = best;
      if (lane == k) mine = best;
    }
    // The other experts' terms of the softmax would cancel in the scaling.
    const float below_first = mine.logit - isa::shfl(mine.logit, 0);
    const float term = lane < p.top_k ? isa::ex2_approx(below_first * 1.44269504F) : 0.0F;
    const float total = warp_sum(term);
    if (lane >= p.top_k) return;
    p.experts(0, token * p.top_k + lane).store(mine.expert);
    p.weights(0, token * p.top_k + lane).store(term / total);
  }
};

// For each expert: its count, and a row for each choice of it. Rows go by expert and then by token,
// where an atomic counter would give another order in each run.
struct Place {
  struct Params {
    GlobalMatrix<const i32> experts;  // [choices]
    GlobalMatrix<i32> rows;           // [choices]
    GlobalMatrix<i32> counts;         // [experts]
  };
  struct Smem {};

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 item, Smem& /*smem*/) {
    const int expert = static_cast<int>(item);
    const int lane = isa::lane_index();
    const int share = ceil_div(p.experts.cols, kWarpThreads);
    const int end = min_of((lane + 1) * share, p.experts.cols);
    int earlier = 0;
    int own = 0;
    for (int choice = lane * share; choice < end; ++choice) {
      const int chosen = p.experts(0, choice).load();
      earlier += chosen < expert ? 1 : 0;
      own += chosen == expert ? 1 : 0;
    }
    int running = own;  // Of this lane and those before it.
    for (int step = 1; step < kWarpThreads; step *= 2) {
      const int before = isa::shfl(running, max_of(lane - step, 0));
      if (lane >= step) running += before;
    }
    if (lane == kWarpThreads - 1) p.counts(0, expert).store(running);
    int row = warp_sum(earlier) + running - own;
    for (int choice = lane * share; choice < end; ++choice) {
      if (p.experts(0, choice).load() == expert) p.rows(0, choice).store(row++);
    }
  }
};

// For each choice: a copy of its quantised token in its row.
struct Gather {
  struct Params {
    GlobalMatrix<const i32> rows;      // [choices]
    GlobalMatrix<const e4m3> values;   // [tokens, hidden]
    GlobalMatrix<const float> scales;  // [tokens, hidden / 128]
    GlobalMatrix<e4m3> row_values;     // [choices, hidden]
    GlobalMatrix<float> row_scales;    // [choices, hidden / 128]
    int top_k;
  };
  struct Smem {};

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 item, Smem& /*smem*/) {
    const int choice = static_cast<int>(item);
    const int token = choice / p.top_k;
    const int row = p.rows(0, choice).load();
    for (int col = 16 * isa::lane_index(); col < p.values.cols; col += 16 * kWarpThreads)
      p.row_values.store(p.values.load<16>(token, col), row, col);
    for (int col = isa::lane_index(); col < p.scales.cols; col += kWarpThreads)
      p.row_scales(row, col).store(p.scales(token, col).load());
  }
};

// For each token: the weighted sum of its rows. One thread adds all of an element's terms, in the
// order of the choices, so it needs no atomics.
struct WeightedSum {
  struct Params {
    GlobalMatrix<const i32> rows;       // [choices]
    GlobalMatrix<const float> weights;  // [choices]
    GlobalMatrix<const bf16> results;   // [choices, hidden]
    GlobalMatrix<bf16> out;             // [tokens, hidden]
    int top_k;
  };
  struct Smem {};

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 item, Smem& /*smem*/) {
    const int token = static_cast<int>(item);
    for (int col = 8 * isa::lane_index(); col < p.out.cols; col += 8 * kWarpThreads) {
      Vector<float, 8> sums{};
      for (int choice = token * p.top_k; choice < (token + 1) * p.top_k; ++choice) {
        const float weight = p.weights(0, choice).load();
        const Vector<bf16, 8> terms = p.results.load<8>(p.rows(0, choice).load(), col);
        TILEPIPE_UNROLL
        for (int i = 0; i < 8; ++i) sums[i] = isa::fma_rn(weight, terms[i].to_float(), sums[i]);
      }
      Vector<bf16, 8> rounded;
      TILEPIPE_UNROLL
      for (int i = 0; i < 8; ++i) rounded[i] = isa::cvt<bf16>(sums[i]);
      p.out.store(rounded, token, col);
    }
  }
};
