// What `microscaled_gemm` hands to the kernels of one architecture. Not part of the public
// interface.
#pragma once

#include <optional>

#include <tilepipe/ops/microscaled/tensor.h>

namespace tilepipe::detail {

// D[M, N] = A[M, K] * B[N, K]^T, times both tensor scales, plus the bias. Types, shapes and overlap
// have been checked, and M and N are above 0; K may be 0 or ragged, and the strides are any.
struct MicroProduct {
  // Matrices with values and scales typed u8, each with either layout of scales. Both are NVFP4,
  // or each is one of the MX formats.
  MicroRef a;
  MicroRef b;
  TensorRef d;                         // bf16, f16 or f32.
  std::optional<TensorRef> bias = {};  // [N] of bf16, f16 or f32.
  int max_sms = 0;                     // 0 for all of them.
};

absl::Status microscaled_gemm_sm100(const MicroProduct& product, const Stream& stream);
absl::Status microscaled_gemm_sm120(const MicroProduct& product, const Stream& stream);

}  // namespace tilepipe::detail
