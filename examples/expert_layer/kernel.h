// An expert layer's routing, which differs from model to model. A block is one warp.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/runtime/isa/approximate.h>
#include <tilepipe/runtime/isa/arithmetic.h>

using namespace tilepipe;

TILEPIPE_DEVICE float warp_sum(float value) {
  TILEPIPE_UNROLL
  for (int mask = 1; mask < kWarpThreads; mask *= 2) value += isa::shfl_xor(value, mask);
  return value;
}

// For each token: its top_k experts, and their softmax weights, scaled to a sum of 1.
struct Route {
  struct Params {
    GlobalMatrix<const float> logits;  // [tokens, experts]
    GlobalMatrix<i32> experts;         // [tokens, top_k], where top_k is at most a warp.
    GlobalMatrix<float> weights;       // [tokens, top_k]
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
    const int top_k = p.experts.cols;
    Candidate last{};
    Candidate mine{};  // Lane k keeps the k-th.
    for (int k = 0; k < top_k; ++k) {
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
    const float term = lane < top_k ? isa::ex2_approx(below_first * 1.44269504F) : 0.0F;
    const float total = warp_sum(term);
    if (lane >= top_k) return;
    p.experts(token, lane).store(mine.expert);
    p.weights(token, lane).store(term / total);
  }
};
