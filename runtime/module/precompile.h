// Builds kernels ahead of time, with no GPU, into a folder that serves them with no compiler.
//
//   const std::vector<KernelSpec> kernels{{module, "Scale<4>"}, {module, "Scale<8>"}};
//   TILEPIPE_ASSIGN_OR_RETURN(auto built, precompile(kernels, "sm_90a", "kernels"));
//
// A process uses the folder if `CacheConfig::precompiled` or $TILEPIPE_PRECOMPILED names it.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include <tilepipe/runtime/module/module.h>

namespace tilepipe {

// The arguments of one call to `Module::kernel`.
struct KernelSpec {
  Module module;
  std::string type;
  ModuleOptions overrides = {};
};

struct PrecompiledKernel {
  std::string type;
  std::string path;
  int smem_bytes = 0;
  // These are for each thread, and 0 in a build for the simulator.
  int registers = 0;
  int spill_bytes = 0;  // Stored to local memory for want of registers.
  int stack_bytes = 0;
  bool reused = false;  // The folder had it already.
};

// Told of each kernel as it is finished, by one thread at a time.
using PrecompileProgress = std::function<void(const PrecompiledKernel&, int done, int total)>;

// `arch` is a GPU's, such as "sm_90a", or a simulator's name, such as "sim:sm90" or "ptx:sm90".
// `jobs` kernels are built at once, or with 0 one for each core. Returns each distinct kernel, in
// the order given. The first failure ends the work, and leaves only whole files.
absl::StatusOr<std::vector<PrecompiledKernel>> precompile(std::span<const KernelSpec> kernels,
                                                          const std::string& arch,
                                                          const std::string& folder, int jobs = 0,
                                                          const PrecompileProgress& progress = {});

}  // namespace tilepipe
