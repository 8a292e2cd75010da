// A softmax over rows that arrive a tile at a time.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

// The largest score of each row so far, and this thread's part of the sum of its weights.
struct RunningSoftmax {
  RowValues largest{{kMinusInfinity, kMinusInfinity}};
  RowValues sum{};

  // Turns scores into weights. Returns the factor for what was summed under the old maximum.
  template <int Keys>
  TILEPIPE_DEVICE RowValues add(RegisterTile<float, Keys>& scores, float scale) {
    const RowValues before = largest;
    largest = row_max(scores, before);
    const RowValues factor = exp2((before - largest) * scale);
    scores = exp2(scores * scale - largest * scale);
    sum = reduce_own(scores, sum * factor, Plus{});
    return factor;
  }
  TILEPIPE_DEVICE RowValues total() const { return reduce_shared(sum, Plus{}); }
};
