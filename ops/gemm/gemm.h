// Matrix products: D[M, N] = A[M, K] * B[N, K]^T, as linear layers store their weights.
//
//   TILEPIPE_RETURN_IF_ERROR(gemm(a, b, d, stream));
//   TILEPIPE_RETURN_IF_ERROR(gemm(qa, qb, d, stream, {.epilogue = {.bias = bias}}));
//   TILEPIPE_RETURN_IF_ERROR(grouped_gemm(tokens, experts, d, {.counts = counts}, stream));
//
// Any sizes and strides work, and only D's own elements are written; give a workspace for operands
// that TMA cannot address. Sums have a fixed order, so a call repeats bit for bit.
//
// The calls are asynchronous and thread-safe. The first use of a kernel compiles it; after that
// they neither allocate device memory nor synchronise. docs/ops.md has the types and the limits.
#pragma once

#include <tilepipe/ops/formats/operand.h>
#include <tilepipe/ops/gemm/options.h>

namespace tilepipe {

// The operands may have any formats that the device multiplies. D is plain, or FP8 with block
// scales, which requantises to 1 x 128. With a D of three dimensions it is a batch, and an operand
// of two is shared by all.
absl::Status gemm(const GemmOperand& a, const GemmOperand& b, const GemmOperand& d,
                  const Stream& stream, const GemmOptions& options = {});

// The same, for callers who want block scales in the signature. A has 1 x 128 blocks.
absl::Status block_scaled_gemm(const Fp8Ref& a, const Fp8Ref& b, const GemmOperand& d,
                               const Stream& stream, const GemmOptions& options = {});

absl::Status grouped_gemm(const GemmOperand& a, const GemmOperand& b, const GemmOperand& d,
                          const Groups& groups, const Stream& stream,
                          const GemmOptions& options = {});

}  // namespace tilepipe
