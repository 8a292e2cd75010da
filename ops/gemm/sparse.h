// `gemm` and `explain_gemm`, for callers who want a 2:4 operand in the signature.
//
//   TILEPIPE_ASSIGN_OR_RETURN(SparseTensor weight, compress(pruned, stream));
//   TILEPIPE_RETURN_IF_ERROR(weight.prepare(stream));  // Optional
//   TILEPIPE_RETURN_IF_ERROR(sparse_linear(x, weight, y, stream, {.epilogue = {.bias = bias}}));
//
// Both operands are bf16, f16, f32 (multiplied as tf32), FP8, or 8-bit integers. D is bf16, f16 or
// f32, or for integers i32. Any sizes with a K of whole groups work, with any strides, and only D's
// own elements are written. The metadata must be legal: see `check_metadata`.
#pragma once

#include <tilepipe/ops/formats/sparse/format.h>
#include <tilepipe/ops/gemm/planning.h>

namespace tilepipe {

// A is sparse, as the tensor cores have it. `constant_weights` has no effect here.
inline absl::Status sparse_gemm(const SparseRef& a, const TensorRef& b, const TensorRef& d,
                                const Stream& stream, const GemmOptions& options = {}) {
  return gemm(a, b, d, stream, options);
}

// B is sparse, as a linear layer's weights are.
inline absl::Status sparse_linear(const TensorRef& a, const SparseRef& b, const TensorRef& d,
                                  const Stream& stream, const GemmOptions& options = {}) {
  return gemm(a, b, d, stream, options);
}

inline absl::StatusOr<GemmChoice> explain_sparse_gemm(const SparseRef& a, const TensorRef& b,
                                                      const TensorRef& d,
                                                      const DeviceContext& device,
                                                      const GemmOptions& options = {}) {
  return explain_gemm({a, b, d}, device, options);
}

inline absl::StatusOr<GemmChoice> explain_sparse_linear(const TensorRef& a, const SparseRef& b,
                                                        const TensorRef& d,
                                                        const DeviceContext& device,
                                                        const GemmOptions& options = {}) {
  return explain_gemm({a, b, d}, device, options);
}

}  // namespace tilepipe
