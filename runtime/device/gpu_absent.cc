// Takes the place of gpu_backend.cc in a build without the CUDA Toolkit.
#include <tilepipe/runtime/device/backend.h>

namespace tilepipe::detail {

absl::StatusOr<std::shared_ptr<Backend>> open_gpu(const DeviceOptions& /*options*/) {
  return absl::NotFoundError(
      "this tilepipe was built without the CUDA Toolkit, so it has only the simulator");
}

}  // namespace tilepipe::detail
