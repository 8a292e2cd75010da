// Matrix products with one 2:4 operand: D[M, N] = A[M, K] * B[N, K]^T, on Hopper.
//
//   TILEPIPE_ASSIGN_OR_RETURN(SparseTensor weight, compress(pruned, stream));
//   TILEPIPE_RETURN_IF_ERROR(weight.prepare(stream));  // Optional
//   TILEPIPE_RETURN_IF_ERROR(sparse_linear(x, weight, y, stream, {.epilogue = {.bias = bias}}));
//
// Both operands are bf16, f16, f32 (multiplied as tf32), FP8, or 8-bit integers. D is bf16, f16 or
// f32, or for integers i32. Any sizes with a K of whole groups work, with any strides, and only D's
// own elements are written. The metadata must be legal: see `check_metadata`.
//
// The calls are asynchronous and thread-safe. The first use of a kernel compiles it; after that
// they neither allocate device memory nor synchronise.
#pragma once

#include <vector>

#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/ops/sparse/format.h>

namespace tilepipe {

// A is sparse, as the tensor cores have it. `constant_weights` has no effect here.
absl::Status sparse_gemm(const SparseRef& a, const TensorRef& b, const TensorRef& d,
                         const Stream& stream, const GemmOptions& options = {});

// B is sparse, as a linear layer's weights are.
absl::Status sparse_linear(const TensorRef& a, const SparseRef& b, const TensorRef& d,
                           const Stream& stream, const GemmOptions& options = {});

// Which kernel those calls would run and why, and the others that `options.tiling` could ask for.
absl::StatusOr<GemmChoice> explain_sparse_gemm(const SparseRef& a, const TensorRef& b,
                                               const TensorRef& d, const DeviceContext& device,
                                               const GemmOptions& options = {});
absl::StatusOr<GemmChoice> explain_sparse_linear(const TensorRef& a, const SparseRef& b,
                                                 const TensorRef& d, const DeviceContext& device,
                                                 const GemmOptions& options = {});

namespace detail {

// For `precompile`: the conversions, and what `sparse_linear` with no epilogue chooses on a card of
// `sms` SMs for layers of common sizes in bf16, f16 and e4m3.
std::vector<KernelSpec> default_sparse_kernels(int sms);

}  // namespace detail
}  // namespace tilepipe
