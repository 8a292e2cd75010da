// Device tensors whose rows are padded to the stride that TMA needs, and views of their real part.
#pragma once

#include <tilepipe/runtime/device/context.h>

namespace tilepipe::detail {

// With rows that are a multiple of 16 bytes.
inline Extents padded_for_tma(DType type, Extents shape) {
  shape.back() = round_up<i64>(shape.back(), 16 / size_of(type));
  return shape;
}

inline absl::StatusOr<DeviceTensor> allocate_padded(const DeviceContext& device,
                                                    const TensorRef& like) {
  TILEPIPE_RETURN_IF_ERROR(byte_size(like.dtype, like.shape).status());
  return device.allocate(like.dtype, padded_for_tma(like.dtype, like.shape));
}

inline absl::StatusOr<DeviceTensor> upload_padded(const DeviceContext& device,
                                                  const TensorRef& host) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor packed, HostTensor::copy_of(host));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor padded, packed.with_padded_rows());
  return device.upload(padded);
}

// The first `shape` elements of each dimension.
inline TensorRef cropped(TensorRef tensor, const Extents& shape) {
  tensor.shape = shape;
  return tensor;
}

// `part` is a view that starts where `whole` does.
inline absl::StatusOr<HostTensor> download_part(const DeviceTensor& whole, TensorRef part) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host, whole.download());
  part.data = host.view().data;
  return HostTensor::copy_of(part);
}

}  // namespace tilepipe::detail
