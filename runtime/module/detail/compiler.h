// The run-time compilers and the linker.
//
// An identity changes whenever the same request could compile to something else. `options` has a
// value for every option.
#pragma once

#include <span>
#include <string>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/module/detail/cache.h>
#include <tilepipe/runtime/module/detail/sources.h>
#include <tilepipe/runtime/module/device_library.h>

namespace tilepipe::detail {

// All that one kernel is compiled from.
struct TranslationUnit {
  std::string text;
  HeaderViews headers;
};

enum class GpuCode : u8 { kCubin, kPtx, kRelocatablePtx, kLtoIr };

// "13.0"
absl::StatusOr<std::string> nvrtc_version();
absl::StatusOr<std::string> nvrtc_identity();
// Whether it can make machine code for `arch`.
absl::StatusOr<bool> nvrtc_knows(const std::string& arch);
absl::StatusOr<CacheEntry> compile_with_nvrtc(const TranslationUnit& unit, const std::string& arch,
                                              const ModuleOptions& options, GpuCode code);

// To a cubin or PTX.
absl::StatusOr<CacheEntry> link_for_gpu(std::span<const LinkInput> inputs, const std::string& arch,
                                        const ModuleOptions& options, GpuCode code);

// What the code for the simulator needs of the process that loads it.
std::string host_target(const ModuleOptions& options);
// Whether the flags let the compiler read files that no key covers.
bool reads_other_files(const ModuleOptions& options);
absl::StatusOr<std::string> host_compiler_path();
absl::StatusOr<std::string> host_compiler_identity();
// To a shared library.
absl::StatusOr<CacheEntry> compile_for_simulator(const TranslationUnit& unit,
                                                 const ModuleOptions& options);

}  // namespace tilepipe::detail
