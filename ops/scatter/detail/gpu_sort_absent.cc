#include <tilepipe/ops/scatter/detail/sort.h>

namespace tilepipe::detail {

absl::Status sort_on_gpu(TilepipeCubSort& /*sort*/) {
  return absl::FailedPreconditionError("tilepipe was built without the CUDA Toolkit");
}

}  // namespace tilepipe::detail
