// Matrix products: D[M, N] = A[M, K] * B[N, K]^T, as linear layers store their weights.
//
//   TILEPIPE_RETURN_IF_ERROR(gemm(a, b, d, stream));
//   TILEPIPE_RETURN_IF_ERROR(gemm(qa, qb, d, stream, {.epilogue = {.bias = bias}}));  // Fp8Tensors
//   TILEPIPE_RETURN_IF_ERROR(grouped_gemm(tokens, experts, d, {.counts = counts}, stream));
//
// Any sizes and strides work, and only D's own elements are written; what TMA cannot address takes
// a slower kernel. Sums have a fixed order, so a call repeats bit for bit.
//
// The calls are asynchronous and thread-safe. The first use of a kernel compiles it; after that
// they neither allocate device memory nor synchronise. docs/ops.md has the types and the limits.
#pragma once

#include <tilepipe/ops/gemm/options.h>
#include <tilepipe/ops/quantize/quantize.h>

namespace tilepipe {

// A plain tensor, or FP8 with block scales. As an output, that requantises to 1 x 128.
struct GemmOperand {
  TensorRef values;
  std::optional<TensorRef> scales;
  Fp8Block block = Fp8Block::k1x128;

  // NOLINTBEGIN(google-explicit-constructor): callers pass their tensors as they are.
  GemmOperand(TensorRef plain) : values(std::move(plain)) {}
  GemmOperand(const DeviceTensor& plain) : values(plain.view()) {}
  GemmOperand(const Fp8Ref& fp8) : values(fp8.values), scales(fp8.scales), block(fp8.block) {}
  GemmOperand(const Fp8Tensor& fp8) : GemmOperand(fp8.view()) {}
  // NOLINTEND(google-explicit-constructor)
  GemmOperand(void* data, DType type, Extents shape) : values{data, type, std::move(shape)} {}
  GemmOperand(void* data, DType type, Extents shape, Extents strides)
      : values{data, type, std::move(shape), std::move(strides)} {}
};

// With a D of three dimensions it is a batch, and an operand of two is shared by all.
absl::Status gemm(const GemmOperand& a, const GemmOperand& b, const GemmOperand& d,
                  const Stream& stream, const GemmOptions& options = {});

// The same, for callers who want block scales in the signature. A has 1 x 128 blocks.
absl::Status block_scaled_gemm(const Fp8Ref& a, const Fp8Ref& b, const GemmOperand& d,
                               const Stream& stream, const GemmOptions& options = {});

absl::Status grouped_gemm(const GemmOperand& a, const GemmOperand& b, const GemmOperand& d,
                          const Groups& groups, const Stream& stream,
                          const GemmOptions& options = {});

}  // namespace tilepipe
