// Takes the place of cublaslt.cc in a build without cuBLASLt's header.
#include "race.h"

namespace tilepipe::timing {

absl::StatusOr<std::vector<Contender>> cublaslt_contenders(const Problem& /*problem*/,
                                                           const DeviceContext& /*device*/) {
  return absl::NotFoundError("this tilepipe was built without cuBLASLt");
}

}  // namespace tilepipe::timing
