// Matrix products: D[M, N] = A[M, K] * B[N, K]^T, as linear layers store their weights.
//
//   TILEPIPE_RETURN_IF_ERROR(gemm(a, b, d, stream));                // bf16 or f16
//   TILEPIPE_RETURN_IF_ERROR(block_scaled_gemm(qa, qb, d, stream));  // FP8; see quantize.h
//
// D is bf16, f16 or f32. Any sizes and strides work, and only D's own elements are written; what
// TMA cannot address takes a slower kernel. Each element is summed in order along K, so its bits
// depend on nothing but its row of A and its row of B.
//
// The calls are asynchronous and thread-safe. The first use of a kernel compiles it; after that
// they neither allocate device memory nor synchronise.
#pragma once

#include <tilepipe/ops/quantize/quantize.h>
#include <tilepipe/runtime/device/context.h>

namespace tilepipe {

struct GemmOptions {
  // 0 leaves each to the op.
  int tile_n = 0;     // 128, 192 or 256
  int cluster_m = 0;  // 1 or 2
};

absl::Status gemm(const TensorRef& a, const TensorRef& b, const TensorRef& d, const Stream& stream,
                  const GemmOptions& options = {});

// A has 1 x 128 blocks, and B 128 x 128.
absl::Status block_scaled_gemm(const Fp8Ref& a, const Fp8Ref& b, const TensorRef& d,
                               const Stream& stream, const GemmOptions& options = {});

}  // namespace tilepipe
