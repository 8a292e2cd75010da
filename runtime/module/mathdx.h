// NVIDIA's libmathdx, which a GPU's tile operations call where it is present and their switch is
// on. `Kernel::linked` shows what a kernel took from it.
//
// It is opened when a kernel that might use it is first compiled: the file that $TILEPIPE_MATHDX
// names, or without that libmathdx.so.0 on the loader's path, in the CUDA Toolkit or in
// $CONDA_PREFIX.
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/module/device_library.h>

namespace tilepipe {

// "0.3.1", or why the built-in code is used.
absl::StatusOr<std::string> mathdx_version();

namespace detail {

// What defines the calls of runtime/isa/mathdx.h.
DeviceLibrary mathdx_library(const ModuleOptions& options);

}  // namespace detail
}  // namespace tilepipe
