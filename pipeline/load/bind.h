// Turns a tensor into a matrix of a kernel's `Params`. Host code only.
//
//   MyKernel::Params params{};
//   TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a, params.a));
//
// The member's type says how: a `TmaSource` or `TmaSink` gets the tensor map for its tile.
#pragma once

#include <string>
#include <utility>

#include <tilepipe/pipeline/load/matrix_handle.h>
#include <tilepipe/pipeline/load/step_input.h>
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

// For a `TmaTensorSource` or `TmaTensorSink`, whose rank the tensor must have.
absl::Status bind(const DeviceContext& device, const char* name, const TensorRef& tensor,
                  const TensorAccess& access, TensorHandle& handle);

// Fills a member of `Params`, or says which rule the tensor breaks. A matrix has 1 to 3 dimensions:
// [columns], [rows, columns] or [batches, rows, columns].
template <class Matrix>
absl::Status bind(const DeviceContext& device, const char* name, const TensorRef& tensor,
                  Matrix& matrix) {
  constexpr auto kAccess = Matrix::kAccess;
  return bind(device, name, tensor, kAccess, matrix);
}

// A tensor that has passed `check_matrix` as the input of a step (steps.h), which repeats it along
// any dimension of one element. A vector runs along the columns.
StepInput step_input(const TensorRef& tensor);

// The same for a step's member. Its shape must cover the output's: nothing checks that.
template <class Step>
absl::Status bind_step(const char* name, const TensorRef& tensor, Step& step) {
  TILEPIPE_RETURN_IF_ERROR(check_matrix(name, tensor, kDTypeOf<typename Step::Element>));
  step.input = step_input(tensor);
  // A vector for each expert or matrix is [G, length].
  if (Step::kPer != Per::kElement)
    step.input.batch_stride = std::exchange(step.input.row_stride, 0);
  if (Step::kPer == Per::kRow) std::swap(step.input.row_stride, step.input.col_stride);
  return absl::OkStatus();
}

}  // namespace tilepipe
