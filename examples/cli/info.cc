// `tilepipe info`
#include <tilepipe/runtime/module/module.h>

#include "commands.h"
#include "workbench.h"

namespace tilepipe::cli {

absl::Status run_info() {
  const auto show = [](const char* what, const absl::StatusOr<std::string>& value) {
    absl::PrintF("%-16s%s\n", what,
                 value.ok() ? *value : absl::StrFormat("none: %s", value.status().message()));
  };
  const auto described =
      [](const absl::StatusOr<DeviceContext>& device) -> absl::StatusOr<std::string> {
    TILEPIPE_RETURN_IF_ERROR(device.status());
    return describe(device->info());
  };
  const Toolchain toolchain = Toolchain::find();
  show("tilepipe", TILEPIPE_VERSION);
  show("default device", described(DeviceContext::gpu_or_simulator()));
  show("gpu", described(DeviceContext::open("gpu")));
  show("simulator", described(DeviceContext::open("sim:sm90")));
  show("NVRTC", toolchain.nvrtc);
  show("host compiler", toolchain.host_compiler);
  show("kernel cache", toolchain.cache.empty() ? "none: set TILEPIPE_CACHE_PATH" : toolchain.cache);
  return absl::OkStatus();
}

}  // namespace tilepipe::cli
