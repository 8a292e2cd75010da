// The adjoint of the dense GEMM, d = alpha * a * b^T. `Tape::gemm` records it for you.
//
//   TILEPIPE_RETURN_IF_ERROR(gemm_adjoint({a, a_gradient}, {b, b_gradient}, d_gradient, stream));
#pragma once

#include <tilepipe/ops/autodiff/variable.h>

namespace tilepipe {

// Adds to the gradients that `a` and `b` have, by one more GEMM each, so it repeats bit for bit.
// `d_gradient` has the operands' type, or for tf32 is f32. In a batch, an operand that all share
// gets the sum. It is an error if the global `enable_backward` is off.
absl::Status gemm_adjoint(const Variable& a, const Variable& b, const TensorRef& d_gradient,
                          const Stream& stream, float alpha = 1);

namespace detail {

inline DType d_gradient_type(const Variable& a) {
  return a.value.dtype == DType::kTf32 ? DType::kF32 : a.value.dtype;
}
// Checks every argument, except the type of `d_gradient`.
absl::Status check_gemm_adjoint(const Variable& a, const Variable& b, const TensorRef& d_gradient);
absl::Status add_gemm_gradients(const Variable& a, const Variable& b, const TensorRef& d_gradient,
                                const Stream& stream, float alpha);

}  // namespace detail
}  // namespace tilepipe
