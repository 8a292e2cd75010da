#include <tilepipe/ops/scatter/detail/sort.h>
#include <tilepipe/runtime/device/detail/cuda_driver.h>

namespace tilepipe::detail {

absl::Status sort_on_gpu(TilepipeCubSort& sort) {
  TILEPIPE_ASSIGN_OR_RETURN(const Driver* driver, Driver::get());
  CUcontext before = nullptr;
  driver->cuCtxGetCurrent(&before);
  const char* error = tilepipe_cub_sort(&sort);
  if (before != nullptr) driver->cuCtxSetCurrent(before);
  if (error == nullptr) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("CUB's sort of %d records: %s", sort.count, error));
}

}  // namespace tilepipe::detail
