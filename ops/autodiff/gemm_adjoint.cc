#include <tilepipe/ops/autodiff/gemm_adjoint.h>
#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/detail/views.h>
#include <tilepipe/ops/gemm/detail/problem.h>
#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/runtime/module/options.h>

namespace tilepipe {
namespace {

// gradient += alpha * d_gradient * other
absl::Status add_gradient(const std::optional<TensorRef>& gradient, const TensorRef& d_gradient,
                          const TensorRef& other, const Stream& stream, float alpha) {
  if (!gradient) return absl::OkStatus();
  const GemmOptions adding{.epilogue = {.alpha = alpha, .beta = 1}};
  if (gradient->rank() == d_gradient.rank())
    return gemm(d_gradient, other.transposed(), *gradient, stream, adding);
  // An operand that the whole batch shares gets the sum of its gradients.
  for (i64 i = 0; i < d_gradient.shape[0]; ++i) {
    const TensorRef its_other = other.rank() == 2 ? other : detail::matrix_in(other, i);
    TILEPIPE_RETURN_IF_ERROR(
        gemm(detail::matrix_in(d_gradient, i), its_other.transposed(), *gradient, stream, adding));
  }
  return absl::OkStatus();
}

absl::Status check_operand(const char* name, const Variable& operand, const TensorRef& d_gradient,
                           i64 rows, i64 cols) {
  Extents shape{rows, cols};
  if (operand.value.rank() == 3 && d_gradient.rank() == 3)
    shape.insert(shape.begin(), d_gradient.shape[0]);
  TILEPIPE_RETURN_IF_ERROR(detail::check_shape({name, operand.value}, shape, "to fit the product"));
  TILEPIPE_RETURN_IF_ERROR(detail::check_variable(name, operand));
  if (!operand.gradient) return absl::OkStatus();
  const std::string gradient = std::string("the gradient of ") + name;
  return detail::check_type({gradient.c_str(), *operand.gradient},
                            {DType::kF32, DType::kBf16, DType::kF16});
}

}  // namespace

absl::Status detail::check_gemm_adjoint(const Variable& a, const Variable& b,
                                        const TensorRef& d_gradient) {
  const Argument d{"the gradient of d", d_gradient};
  TILEPIPE_RETURN_IF_ERROR(
      check_matrices({"a", a.value}, {DType::kBf16, DType::kF16, DType::kTf32, DType::kF32}));
  TILEPIPE_RETURN_IF_ERROR(size_of(a.value.dtype) == 4
                               ? check_matrices({"b", b.value}, {DType::kTf32, DType::kF32})
                               : check_matrices({"b", b.value}, {a.value.dtype}));
  TILEPIPE_RETURN_IF_ERROR(check_matrices(d, {DType::kBf16, DType::kF16, DType::kF32}));
  const i64 k = a.value.cols();
  TILEPIPE_RETURN_IF_ERROR(check_operand("a", a, d_gradient, d_gradient.rows(), k));
  TILEPIPE_RETURN_IF_ERROR(check_operand("b", b, d_gradient, d_gradient.cols(), k));
  // The two gradients may be one, as in x * x^T.
  if (a.gradient)
    TILEPIPE_RETURN_IF_ERROR(check_output({"the gradient of a", *a.gradient}, {{"b", b.value}, d}));
  if (b.gradient)
    TILEPIPE_RETURN_IF_ERROR(check_output({"the gradient of b", *b.gradient}, {{"a", a.value}, d}));
  return absl::OkStatus();
}

absl::Status detail::add_gemm_gradients(const Variable& a, const Variable& b,
                                        const TensorRef& d_gradient, const Stream& stream,
                                        float alpha) {
  TILEPIPE_RETURN_IF_ERROR(add_gradient(a.gradient, d_gradient, b.value, stream, alpha));
  return add_gradient(b.gradient, d_gradient.transposed(), a.value, stream, alpha);
}

absl::Status gemm_adjoint(const Variable& a, const Variable& b, const TensorRef& d_gradient,
                          const Stream& stream, float alpha) {
  if (!*get_global_config().enable_backward) {
    return absl::FailedPreconditionError(
        "the global config has enable_backward off, so the GEMM's adjoint is not built");
  }
  TILEPIPE_RETURN_IF_ERROR(detail::check_gemm_adjoint(a, b, d_gradient));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_type({"the gradient of d", d_gradient}, {detail::d_gradient_type(a)}));
  return detail::add_gemm_gradients(a, b, d_gradient, stream, alpha);
}

}  // namespace tilepipe
