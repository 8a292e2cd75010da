// NVIDIA's libraries as contenders. Each is opened when it is first needed, on a GPU, and is
// kNotFound where it is missing.
#pragma once

#include "problem.h"

namespace tilepipe::timing {

// Its best guesses, up to eight. Experts are a batch, or with block scales a call each. The shape
// must be one that `nearest_for_cublaslt` leaves as it is. kUnimplemented if it has no such
// product.
Candidates cublaslt_product(const Problem& problem);

// What its own search finds, for D stored either way. $TILEPIPE_CUSPARSELT may name the file.
Candidates cusparselt_product(const Problem& problem);

using Launch = decltype(Contender::launch);

// Factors each copy's [batch, n, n] of f32 in place, and leaves the transposed factor in the upper
// triangle.
absl::StatusOr<Launch> cusolver_cholesky(const std::vector<TensorRef>& matrices,
                                         const TensorRef& info, Arena& arena);
// Of each copy's [batch, n, 2] of f32.
absl::StatusOr<Launch> cufft_forward(const std::vector<TensorRef>& x,
                                     const std::vector<TensorRef>& y, const Stream& stream);

// All these libraries return 0 for success.
template <class Code> absl::Status status_of(Code result, const char* function) {
  if (static_cast<int>(result) == 0) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("%s failed with status %d", function, static_cast<int>(result)));
}

}  // namespace tilepipe::timing
