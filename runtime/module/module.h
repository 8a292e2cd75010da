// `Module`: kernel source that is compiled when it is first needed, by NVRTC for a GPU or by the
// host's compiler for the simulator, and cached on disk.
//
//   Module module("scale.h", source);  // It may include any of tilepipe's device headers.
//   TILEPIPE_RETURN_IF_ERROR(set_module_options({.fast_math = true}, module));
//   TILEPIPE_ASSIGN_OR_RETURN(Kernel kernel, module.kernel(device, "Scale<4>"));
//
// Any thread may use a module. A copy is a module of its own, with the options as they were.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <tilepipe/runtime/device/kernel.h>
#include <tilepipe/runtime/module/cache_config.h>
#include <tilepipe/runtime/module/device_library.h>
#include <tilepipe/runtime/module/options.h>

namespace tilepipe {

namespace detail {
struct ModuleState;
struct ModuleAccess;
}  // namespace detail

// What to compile for, with no device.
struct GpuTarget {
  std::string arch = "sm_90a";
  bool probed = false;  // The build for a device that is opened with `debug` or `trace`.
};

// Machine code, and what the compilers said.
struct Cubin {
  std::string bytes;                     // PTX text instead, if `cuda_output` asks for it.
  std::string log;                       // With ptxas's account of registers and spills.
  std::string trace = {};                // From `compile_time_trace`, unless the kernel was cached.
  std::vector<std::string> linked = {};  // See `Linkage::names`.
};

class Module {
 public:
  // `name` is what errors and reports call the source. `headers` are others that it may include,
  // by their paths from the source.
  Module(const std::string& name, const std::string& source,
         const std::map<std::string, std::string>& headers = {});
  // Reads the file now, and all that it includes with quotes, however deeply.
  static absl::StatusOr<Module> from_file(const std::string& path);
  // For an op, whose bits and cache keys must not depend on the global config. It has the default
  // options, but for `fuse_fp`, which is off, and a quick, portable build for the simulator.
  static Module built_in(const std::string& name, const std::string& source,
                         const std::map<std::string, std::string>& headers = {});

  Module(const Module& other);
  Module& operator=(const Module& other);
  ~Module();

  std::string name() const;
  // What a kernel would be compiled with now: the module's options over the global config.
  ModuleOptions resolved_options() const;
  // Replaces a library of the same name.
  void link(DeviceLibrary library);

  // `type` names a kernel struct of the source, as C++ would, and `overrides` are options for it
  // alone. A compile error comes back as a status with the compiler's message, and is remembered
  // until the module changes.
  absl::StatusOr<Kernel> kernel(const DeviceContext& device, const std::string& type,
                                const ModuleOptions& overrides = {}) const;

  // These need no GPU. The first gives what a GPU would load, and the second ignores the cache.
  absl::StatusOr<Cubin> find_or_compile_for_gpu(const std::string& type,
                                                const GpuTarget& target = {},
                                                const ModuleOptions& overrides = {}) const;
  absl::StatusOr<Cubin> compile_for_gpu(const std::string& type, const GpuTarget& target = {},
                                        const ModuleOptions& overrides = {}) const;

 private:
  friend struct detail::ModuleAccess;
  explicit Module(std::shared_ptr<detail::ModuleState> state);

  mutable std::mutex mutex_;
  std::shared_ptr<detail::ModuleState> state_;  // A change replaces it.
};

// Merges the given options into the module's. Kernels that were handed out stay as they are. An
// unknown key or a bad value is refused, and changes nothing.
absl::Status set_module_options(const ModuleOptions& options, Module& module);
absl::Status set_module_options(const OptionText& text, Module& module);
ModuleOptions get_module_options(const Module& module);

// What run-time compilation would use, or why it cannot.
struct Toolchain {
  absl::StatusOr<std::string> nvrtc;
  absl::StatusOr<std::string> host_compiler;
  std::string cache;

  static Toolchain find();
};

}  // namespace tilepipe
