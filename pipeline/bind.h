// Turns a tensor into a matrix of a kernel's `Params`. Host code only.
//
//   MyKernel::Params params{};
//   TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a, params.a));
//
// The member's type says how: a `TmaSource` or `TmaSink` gets the tensor map for its tile.
#pragma once

#include <string>

#include <tilepipe/pipeline/matrix_handle.h>
#include <tilepipe/runtime/device/context.h>

namespace tilepipe {

// Sizes stay below this, so that a tile hanging over the edge still has int coordinates.
inline constexpr i64 kMaxMatrixExtent = (i64{1} << 31) - (1 << 16);

// Refuses a view that is no matrix (or batch of matrices, or row) of this type, naming it `name`.
absl::Status check_matrix(const char* name, const TensorRef& tensor, DType dtype);

// Whether TMA can reach the tensor. Where it cannot, `bind` gives the rule that it breaks.
bool fits_tma(const TensorRef& tensor, MatrixAccess::Way way);

absl::Status bind(const DeviceContext& device, const char* name, const TensorRef& tensor,
                  const MatrixAccess& access, MatrixHandle& matrix);

template <class Matrix>
absl::Status bind(const DeviceContext& device, const char* name, const TensorRef& tensor,
                  Matrix& matrix) {
  constexpr MatrixAccess kAccess = Matrix::kAccess;
  return bind(device, name, tensor, kAccess, matrix);
}

}  // namespace tilepipe
