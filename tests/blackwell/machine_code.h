// What NVRTC makes of a kernel. None of it needs a GPU.
#pragma once

#include <string>

#include <absl/strings/match.h>

#include <tilepipe/runtime/module/precompile.h>

#include "tests/support/program.h"

namespace tilepipe::testing {

inline Cubin compiled(const std::string& arch, const KernelSpec& kernel,
                      const ModuleOptions& options = {}) {
  return must(kernel.module.compile_for_gpu(kernel.type, {.arch = arch}, options));
}

// ptxas tells of what it had to work around only as information, numbered C75xx.
inline void check_clean(const std::string& arch, const KernelSpec& kernel) {
  const std::string log = compiled(arch, kernel).log;
  INFO(kernel.type, "\n", log);
  CHECK(absl::StrContains(log, "for '" + arch + "'"));
  CHECK(absl::StrContains(log, " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"));
  CHECK_FALSE(absl::StrContains(log, "(C75"));
  CHECK_FALSE(absl::StrContains(log, "warning"));
}

inline std::string ptx_of(const std::string& arch, const KernelSpec& kernel) {
  return compiled(arch, kernel, {.cuda_output = CudaOutput::kPtx}).bytes;
}

inline std::string listing_of(const std::string& arch, const KernelSpec& kernel) {
  const std::string path = scratch_folder() / "listed.cubin";
  REQUIRE_OK(write_file(path, compiled(arch, kernel).bytes));
  return run_program({TILEPIPE_NVDISASM, "--print-code", path}).out;
}

}  // namespace tilepipe::testing
