// `Variable`: a tensor with the tensor that its gradient is added to.
//
//   const Variable w{weights, weight_gradients};
//   const Variable x{inputs};  // A constant
//   TILEPIPE_RETURN_IF_ERROR(bind(device, "w", w, params.w));
#pragma once

#include <optional>

#include <tilepipe/pipeline/load/bind.h>

namespace tilepipe {

// Both are views of device memory with up to 3 dimensions. The gradient has the value's shape, and
// is f64, f32, bf16 or f16.
struct Variable {
  TensorRef value;
  std::optional<TensorRef> gradient = {};
};

template <class T, class Gradient> struct GlobalVariable;

namespace detail {

absl::Status check_float_type(const std::string& name, DType type);
absl::Status check_variable(const std::string& name, const Variable& variable);
absl::Status bind_variable(const DeviceContext& device, const char* name, const Variable& variable,
                           DType value_type, DType gradient_type, MatrixHandle& value,
                           MatrixHandle& gradient);

// A tensor of no dimensions as one of one, which the checks and `bind` take.
TensorRef with_a_dimension(const TensorRef& tensor);

// Copies `from` to `to`, which has its shape, in `to`'s type.
absl::Status copy_floats(const TensorRef& from, const TensorRef& to, const Stream& stream);
absl::Status fill_floats(const TensorRef& to, double value, const Stream& stream);

}  // namespace detail

// Fills a member of a kernel's `Params`; see device/variable.h.
template <class T, class Gradient>
absl::Status bind(const DeviceContext& device, const char* name, const Variable& variable,
                  GlobalVariable<T, Gradient>& member) {
  return detail::bind_variable(device, name, variable, kDTypeOf<T>, kDTypeOf<Gradient>,
                               member.value, member.gradient);
}

}  // namespace tilepipe
