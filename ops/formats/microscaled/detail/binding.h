// From a checked `MicroRef` to a member of a kernel's `Params`.
#pragma once

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/formats/microscaled/tensor.h>
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/pipeline/load/micro_matrix.h>

namespace tilepipe::detail {

// `check_output` against every part of `tensor`.
inline absl::Status check_output_beside(Argument output, const char* name, const MicroRef& tensor) {
  TILEPIPE_RETURN_IF_ERROR(check_output(output, {{name, tensor.values}, {name, tensor.scales}}));
  if (!has_tensor_scale(tensor.format)) return absl::OkStatus();
  return check_output(output, {{name, tensor.tensor_scale}});
}

template <class Byte>
absl::Status bind_scales(const DeviceContext& device, const MicroRef& tensor,
                         ScaleMatrix<Byte>& matrix) {
  matrix.layout = tensor.scale_layout;
  return bind(device, "the scales", as_bytes(tensor).scales, matrix.bytes);
}

template <class Float = const float> TensorScale<Float> tensor_scale_of(const MicroRef& tensor) {
  if (!has_tensor_scale(tensor.format)) return {};
  const TensorRef& scale = tensor.tensor_scale;
  return {{reinterpret_cast<u64>(scale.data)}, scale.cols() == 1 ? 0 : scale.strides[0]};
}

template <class Byte>
absl::Status bind_micro(const DeviceContext& device, const MicroRef& tensor,
                        MicroMatrix<Byte>& matrix) {
  matrix.tensor_scale = tensor_scale_of<Select<kConst<Byte>, const float, float>>(tensor);
  TILEPIPE_RETURN_IF_ERROR(bind_scales(device, tensor, matrix.scales));
  return bind(device, "the values", as_bytes(tensor).values, matrix.values);
}

}  // namespace tilepipe::detail
