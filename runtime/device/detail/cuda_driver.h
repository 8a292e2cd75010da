// The functions of a CUDA driver: NVIDIA's, loaded on first use, or the one in runtime/sim/driver.
#pragma once

#include <absl/status/statusor.h>
#include <cuda.h>

// clang-format off
#define TILEPIPE_DRIVER_FUNCTIONS(X)                                                               \
  X(cuInit) X(cuGetErrorName) X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName)                \
  X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease)                 \
  X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuCtxSynchronize) X(cuMemAlloc) X(cuMemFree)             \
  X(cuMemHostAlloc) X(cuMemHostGetDevicePointer) X(cuMemFreeHost) X(cuMemcpyHtoDAsync)             \
  X(cuMemcpyDtoDAsync) X(cuMemsetD8Async) X(cuTensorMapEncodeTiled) X(cuStreamCreate)              \
  X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuStreamBeginCapture)           \
  X(cuStreamEndCapture) X(cuStreamIsCapturing) X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) \
  X(cuEventSynchronize) X(cuEventElapsedTime) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch)      \
  X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuModuleLoadData) X(cuModuleUnload)                    \
  X(cuModuleGetFunction) X(cuModuleGetGlobal) X(cuFuncSetAttribute) X(cuLaunchKernelEx)            \
  X(cuOccupancyMaxActiveClusters) X(cuOccupancyMaxActiveBlocksPerMultiprocessor)                   \
  X(cuDriverGetVersion) X(cuMemcpyDtoHAsync) X(cuThreadExchangeStreamCaptureMode)
// clang-format on

namespace tilepipe::detail {

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TILEPIPE_DECLARE(function) decltype(&::function) function = nullptr;
  TILEPIPE_DRIVER_FUNCTIONS(TILEPIPE_DECLARE)
  TILEPIPE_DECLARE(cuFuncGetParamInfo)  // Null in a driver older than CUDA 12.4.
#undef TILEPIPE_DECLARE
  // Only the simulated driver has this: why the thread's last call failed.
  absl::Status (*take_reason)() = nullptr;

  // kNotFound where the machine has no driver, too old a one, or no GPU.
  static absl::StatusOr<const Driver*> get();

  absl::Status status_of(CUresult result, const char* function) const;
};

}  // namespace tilepipe::detail
