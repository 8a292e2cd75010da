// Takes the place of the peers whose headers this build lacks.
#include "peers.h"

namespace tilepipe::timing {

#ifndef TILEPIPE_HAS_CUBLASLT
Candidates cublaslt_product(const Problem& /*problem*/) {
  return absl::NotFoundError("this tilepipe was built without cuBLASLt");
}
#endif

#ifndef TILEPIPE_HAS_SOLVERS
absl::StatusOr<Launch> cusolver_cholesky(const std::vector<TensorRef>& /*matrices*/,
                                         const TensorRef& /*info*/, Arena& /*arena*/) {
  return absl::NotFoundError("this tilepipe was built without cuSOLVER and cuFFT");
}

absl::StatusOr<Launch> cufft_forward(const std::vector<TensorRef>& /*x*/,
                                     const std::vector<TensorRef>& /*y*/,
                                     const Stream& /*stream*/) {
  return absl::NotFoundError("this tilepipe was built without cuSOLVER and cuFFT");
}
#endif

}  // namespace tilepipe::timing
