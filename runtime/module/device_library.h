// `DeviceLibrary`: compiled device code that a module's kernels call on a GPU, linked by nvJitLink.
//
//   module.link({.name = "filters", .version = "1.2", .prepare = [](const LinkRequest& request) {
//     return Linkage{.prelude = "extern \"C\" __device__ float blur(float);",
//                    .inputs = {{LinkInput::Kind::kLtoIr, lto_ir_for(request.arch)}}};
//   }});
//
// The simulator links nothing, so the source needs its own code for when the prelude is absent.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <tilepipe/runtime/module/options.h>

namespace tilepipe {

struct LinkInput {
  enum class Kind : u8 { kLtoIr, kFatbin, kPtx };
  Kind kind = Kind::kLtoIr;
  std::string bytes;
};

struct LinkRequest {
  std::string arch;       // "sm_90a"
  ModuleOptions options;  // Each has a value.
  // The kernel as relocatable PTX, behind a prelude. Its `.extern` lines show what it would call.
  absl::FunctionRef<absl::StatusOr<std::string>(const std::string& prelude)> compile_to_ptx;
};

struct Linkage {
  std::string prelude = {};            // Stands before the module's source. It can include nothing.
  std::vector<LinkInput> inputs = {};  // With none, the kernel is compiled as usual.
  std::vector<std::string> names = {};  // What they hold, for `Kernel::linked` to show.
};

// The name, the version and the request must determine the linkage, since the cache knows no more.
struct DeviceLibrary {
  std::string name;
  // Like a compiler's version, this does not count for a precompiled kernel.
  std::string version;
  // Called only when a kernel has to be compiled, from any thread.
  std::function<absl::StatusOr<Linkage>(const LinkRequest&)> prepare;
};

}  // namespace tilepipe
