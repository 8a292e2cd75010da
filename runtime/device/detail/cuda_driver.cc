#include <tilepipe/runtime/device/detail/cuda_driver.h>
#include <tilepipe/runtime/device/shared_library.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/diagnostics/report.h>

namespace tilepipe::detail {
namespace {

absl::StatusOr<Driver> load_driver() {
  // A Toolkit's folders hold only stubs of it, and containers choose theirs in the loader's cache.
  const absl::StatusOr<SharedLibrary> library = SharedLibrary::open_by_name("libcuda.so.1");
  TILEPIPE_RETURN_IF_ERROR(in_context("there is no NVIDIA driver", library.status()));
  Driver driver;
  absl::Status found;
#define TILEPIPE_FIND(function) \
  found.Update(library->find(TILEPIPE_QUOTE(function), driver.function));
  TILEPIPE_DRIVER_FUNCTIONS(TILEPIPE_FIND)
#undef TILEPIPE_FIND
  // A machine with an old driver has no supported GPU, and tools still run on its simulator.
  if (!found.ok()) return absl::NotFoundError(found.message());
  library->find("cuFuncGetParamInfo", driver.cuFuncGetParamInfo).IgnoreError();
  const CUresult result = driver.cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY) {
    return absl::NotFoundError("the NVIDIA driver finds no GPU");
  }
  TILEPIPE_RETURN_IF_ERROR(driver.status_of(result, "cuInit"));
  return driver;
}

}  // namespace

absl::StatusOr<const Driver*> Driver::get() {
  static const absl::StatusOr<Driver> kDriver = load_driver();
  TILEPIPE_RETURN_IF_ERROR(kDriver.status());
  return &*kDriver;
}

absl::Status Driver::status_of(CUresult result, const char* function) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  absl::Status reason = take_reason == nullptr ? absl::OkStatus() : take_reason();
  if (Report::from(reason)) return reason;
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  const auto code = result == CUDA_ERROR_OUT_OF_MEMORY   ? absl::StatusCode::kResourceExhausted
                    : result == CUDA_ERROR_INVALID_VALUE ? absl::StatusCode::kInvalidArgument
                                                         : absl::StatusCode::kInternal;
  return {code, absl::StrFormat("%s failed with %s (%d)%s%s", function,
                                name == nullptr ? "an error" : name, static_cast<int>(result),
                                reason.ok() ? "" : ": ", reason.message())};
}

}  // namespace tilepipe::detail
