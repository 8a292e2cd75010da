// What a Blackwell GEMM does to a sum before it is rounded: NVFP4's two tensor scales, and then the
// bias. Each is a run-time choice, so neither makes another kernel. Not part of the public
// interface.
#pragma once

#include <tilepipe/pipeline/register_tile.h>
#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe::detail {

// An address of 0 means that there is none.
struct ScaleAndBias {
  GlobalPtr<const float> a_scale;
  GlobalPtr<const float> b_scale;
  u64 bias_address;
  i64 bias_stride;
  int bias_size;
  DType bias_type;

  constexpr bool has_scale() const { return a_scale.address != 0; }
  constexpr bool has_bias() const { return bias_address != 0; }

  TILEPIPE_DEVICE float scale() const { return isa::mul_rn(a_scale.load(), b_scale.load()); }
  // A column past the edge is never stored, so it may as well have the last one's.
  TILEPIPE_DEVICE float bias(int col) const {
    const i64 index = min_of(col, bias_size - 1) * bias_stride;
    if (bias_type == DType::kF32) return (GlobalPtr<const float>{bias_address} + index).load();
    const u16 bits = (GlobalPtr<const u16>{bias_address} + index).load();
    return bias_type == DType::kF16 ? isa::cvt<float>(f16{bits}) : isa::cvt<float>(bf16{bits});
  }

  // To tiles that lie above each other, from column `first_col` of the output.
  template <int Cols, int N>
  TILEPIPE_DEVICE void apply(RegisterTile<float, Cols> (&tiles)[N], int first_col) const {
    constexpr int kElements = RegisterTile<float, Cols>::kElements;
    if (has_scale()) {
      const float both = scale();
      TILEPIPE_UNROLL
      for (int i = 0; i < N * kElements; ++i) {
        float& sum = tiles[i / kElements][i % kElements];
        sum = isa::mul_rn(sum, both);
      }
    }
    if (!has_bias()) return;
    TILEPIPE_UNROLL
    for (int i = 0; i < kElements / 2; ++i) {
      const int upper = i / 2 * 4 + i % 2;  // Two elements on is the same column, 8 rows lower.
      const float term = bias(first_col + tiles[0].coord(upper).col);
      TILEPIPE_UNROLL
      for (int j = 0; j < 2 * N; ++j) {
        float& sum = tiles[j / 2][upper + j % 2 * 2];
        sum = isa::add_rn(sum, term);
      }
    }
  }
};

}  // namespace tilepipe::detail
