// Takes the place of the GPU's backend and the simulated driver in a build without the CUDA
// Toolkit.
#include <tilepipe/runtime/device/detail/backend.h>

namespace tilepipe::detail {

absl::StatusOr<std::shared_ptr<Backend>> open_gpu(const DeviceOptions& /*options*/) {
  return absl::NotFoundError(
      "this tilepipe was built without the CUDA Toolkit, so it has only the simulator");
}

absl::StatusOr<std::shared_ptr<Backend>> open_interpreter(const Architecture& /*architecture*/,
                                                          const DeviceOptions& /*options*/) {
  return absl::NotFoundError(
      "this tilepipe was built without the CUDA Toolkit, which a ptx: device needs");
}

}  // namespace tilepipe::detail
