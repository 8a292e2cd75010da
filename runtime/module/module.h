// `Module`: kernel source that is compiled when it is first needed, by NVRTC for a GPU or by the
// host's compiler for the simulator, and cached on disk.
//
//   Module module("scale.h", source);  // It may include any of tilepipe's device headers.
//   TILEPIPE_ASSIGN_OR_RETURN(Kernel kernel, module.kernel(device, "Scale<4>"));
//
// The cache is $TILEPIPE_CACHE_PATH, or tilepipe in the user's cache folder.
#pragma once

#include <map>
#include <string>

#include <tilepipe/runtime/device/kernel.h>

namespace tilepipe {

struct Cubin {
  std::string bytes;
  std::string log;  // With ptxas's account of registers and spills.
};

class Module {
 public:
  // `name` is what errors and reports call the source. `headers` are others that it may include,
  // by the names that it uses for them.
  Module(std::string name, std::string source, std::map<std::string, std::string> headers = {});
  static absl::StatusOr<Module> from_file(const std::string& path);

  // `type` names a kernel struct of the source, as C++ would. A compile error comes back as a
  // status with the compiler's message.
  absl::StatusOr<Kernel> kernel(const DeviceContext& device, const std::string& type) const;

  // Compiles for sm_90a, with no GPU and past the cache. `probed` is the build for debug mode.
  absl::StatusOr<Cubin> compile_for_gpu(const std::string& type, bool probed = false) const;

 private:
  std::string name_;
  std::string source_;
  std::map<std::string, std::string> headers_;
  std::string digest_;
};

// What run-time compilation would use, or why it cannot.
struct Toolchain {
  absl::StatusOr<std::string> nvrtc;
  absl::StatusOr<std::string> host_compiler;
  std::string cache;

  static Toolchain find();
};

}  // namespace tilepipe
