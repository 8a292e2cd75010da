// The simulated driver's functions: those that tilepipe calls, and those that other programs need.
#pragma once

#include <tilepipe/runtime/device/detail/cuda_driver.h>

// clang-format off
#define TILEPIPE_FURTHER_DRIVER_FUNCTIONS(X)                                                       \
  X(cuDeviceTotalMem) X(cuDevicePrimaryCtxReset) X(cuDevicePrimaryCtxGetState) X(cuCtxPushCurrent) \
  X(cuCtxPopCurrent) X(cuCtxGetDevice) X(cuCtxGetLimit) X(cuCtxSetLimit) X(cuMemGetInfo)           \
  X(cuMemAllocManaged) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemGetAddressRange)                \
  X(cuPointerGetAttribute) X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemcpy2D)               \
  X(cuMemcpy2DAsync) X(cuMemsetD2D8Async) X(cuMemsetD2D16Async) X(cuMemsetD2D32Async)              \
  X(cuStreamGetFlags) X(cuLaunchHostFunc) X(cuGraphClone) X(cuGraphExecUpdate)                     \
  X(cuModuleGetFunctionCount) X(cuModuleEnumerateFunctions) X(cuLibraryLoadData)                   \
  X(cuLibraryUnload) X(cuLibraryGetModule) X(cuLibraryGetKernel) X(cuLibraryGetKernelCount)        \
  X(cuLibraryEnumerateKernels) X(cuKernelGetFunction) X(cuFuncGetAttribute) X(cuFuncGetName)       \
  X(cuOccupancyMaxPotentialClusterSize)
// clang-format on

namespace tilepipe::sim::driver {

struct Api : detail::Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TILEPIPE_DECLARE(function) decltype(&::function) function = nullptr;
  TILEPIPE_FURTHER_DRIVER_FUNCTIONS(TILEPIPE_DECLARE)
#undef TILEPIPE_DECLARE
};

// The driver of all simulated cards. Work runs at once.
const Api& simulated_driver();

// Whether the null stream is the calling thread's own, and not the legacy one.
void use_per_thread_stream(bool per_thread);

}  // namespace tilepipe::sim::driver
