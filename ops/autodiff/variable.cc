#include <tilepipe/ops/autodiff/device/detail/kernel.h>
#include <tilepipe/ops/autodiff/variable.h>
#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe::detail {
namespace {

absl::Status bind_floats(const DeviceContext& device, const char* name, const TensorRef& tensor,
                         MatrixHandle& matrix, DType& type) {
  type = tensor.dtype;
  TILEPIPE_RETURN_IF_ERROR(check_float_type(name, type));
  return bind(device, name, with_a_dimension(tensor), {type}, matrix);
}

absl::Status set_floats(const TensorRef& to, SetFloats::Params params, const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(
      bind_floats(stream.device(), "the gradient", to, params.to, params.to_type));
  TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, byte_size(to.dtype, to.shape));
  if (bytes == 0) return absl::OkStatus();
  if (params.from.address == 0 && params.constant == 0 && to.strides == row_major_strides(to.shape))
    return stream.fill(to.data, 0, bytes);
  static const Module kModule =
      Module::built_in("autodiff", "#include <tilepipe/ops/autodiff/device/detail/kernel.h>");
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            kModule.kernel(stream.device(), "tilepipe::detail::SetFloats"));
  return kernel.launch_items(stream, bytes / size_of(to.dtype), params);
}

}  // namespace

absl::Status check_float_type(const std::string& name, DType type) {
  if (type == DType::kF64 || type == DType::kF32 || type == DType::kBf16 || type == DType::kF16)
    return absl::OkStatus();
  return bad_argument("%s is %s; it must be f64, f32, bf16 or f16", name, name_of(type));
}

TensorRef with_a_dimension(const TensorRef& tensor) {
  return tensor.rank() > 0 ? tensor : TensorRef{tensor.data, tensor.dtype, {1}};
}

absl::Status check_variable(const std::string& name, const Variable& variable) {
  const TensorRef value = with_a_dimension(variable.value);
  TILEPIPE_RETURN_IF_ERROR(check_matrix(name.c_str(), value, value.dtype));
  if (!variable.gradient) return absl::OkStatus();
  const std::string gradient_name = "the gradient of " + name;
  const TensorRef gradient = with_a_dimension(*variable.gradient);
  TILEPIPE_RETURN_IF_ERROR(check_float_type(gradient_name, gradient.dtype));
  TILEPIPE_RETURN_IF_ERROR(check_matrix(gradient_name.c_str(), gradient, gradient.dtype));
  if (gradient.shape != value.shape) {
    return bad_argument("%s has the shape %s; it must be %s to match its value", gradient_name,
                        to_string(gradient.shape), to_string(value.shape));
  }
  return check_output({gradient_name.c_str(), gradient}, {{name.c_str(), value}});
}

absl::Status bind_variable(const DeviceContext& device, const char* name, const Variable& variable,
                           DType value_type, DType gradient_type, MatrixHandle& value,
                           MatrixHandle& gradient) {
  TILEPIPE_RETURN_IF_ERROR(check_variable(name, variable));
  TILEPIPE_RETURN_IF_ERROR(
      bind(device, name, with_a_dimension(variable.value), {value_type}, value));
  gradient = {};
  if (!variable.gradient) return absl::OkStatus();
  return bind(device, (std::string("the gradient of ") + name).c_str(),
              with_a_dimension(*variable.gradient), {gradient_type}, gradient);
}

absl::Status copy_floats(const TensorRef& from, const TensorRef& to, const Stream& stream) {
  SetFloats::Params params{};
  TILEPIPE_RETURN_IF_ERROR(
      bind_floats(stream.device(), "the source", from, params.from, params.from_type));
  return set_floats(to, params, stream);
}

absl::Status fill_floats(const TensorRef& to, double value, const Stream& stream) {
  SetFloats::Params params{};
  params.constant = value;
  return set_floats(to, params, stream);
}

}  // namespace tilepipe::detail
