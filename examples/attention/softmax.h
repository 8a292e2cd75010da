// A softmax over rows that arrive a tile at a time, for heads of size 128.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

// The largest score of each row so far, and the sum of the weights relative to it.
class RunningSoftmax {
 public:
  // Turns scores into weights. Returns the factor for what was summed under the old maximum.
  template <int Keys> TILEPIPE_DEVICE RowValues add(RegisterTile<float, Keys>& scores) {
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
