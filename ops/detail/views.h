// Views that several ops take of their tensors.
#pragma once

#include <tilepipe/runtime/device/tensor.h>

namespace tilepipe::detail {

// `batch` has three dimensions, and `index` is within the first.
inline TensorRef matrix_in(const TensorRef& batch, i64 index) {
  return {batch.slice(0, index, index + 1).data,
          batch.dtype,
          {batch.shape[1], batch.shape[2]},
          {batch.strides[1], batch.strides[2]}};
}

// Whether an op from one to the other works in place.
inline bool is_same_view(const TensorRef& a, const TensorRef& b) {
  return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides;
}

}  // namespace tilepipe::detail
