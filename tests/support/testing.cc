#define DOCTEST_CONFIG_IMPLEMENT
#include "tests/support/testing.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <span>

#include <tilepipe/runtime/module/detail/scratch.h>

namespace tilepipe::testing {

void check_refused(const absl::Status& status, const std::string& text, const char* file,
                   int line) {
  INFO(std::string(file), ":", line, ": expected '", text, "' in ", status.ToString());
  CHECK((!status.ok() && std::string(status.message()).find(text) != std::string::npos));
}

DeviceContext simulator(const DeviceOptions& options) {
  return must(DeviceContext::open("sim:sm90", options));
}

std::string gpu_name() {
  const char* chosen = std::getenv("TILEPIPE_TEST_DEVICE");
  return chosen != nullptr ? chosen : "gpu";
}

DeviceContext gpu() {
  static const DeviceContext kGpu = must(DeviceContext::open(gpu_name(), {.sms = 4}));
  return kGpu;
}

std::vector<DeviceContext> both_simulators(const std::string& arch, const DeviceOptions& options) {
  std::vector<DeviceContext> devices{must(DeviceContext::open("sim:" + arch, options))};
  absl::StatusOr<DeviceContext> ptx = DeviceContext::open("ptx:" + arch, options);
  if (!absl::IsNotFound(ptx.status())) devices.push_back(must(std::move(ptx)));
  return devices;
}

std::filesystem::path golden_folder() {
  const char* chosen = std::getenv("TILEPIPE_GOLDEN");
  return chosen != nullptr && std::filesystem::is_directory(chosen) ? chosen
                                                                    : TILEPIPE_SOURCE_DIR
             "/../shared/golden";
}

std::filesystem::path scratch_folder() {
  static const detail::ScratchFolder kFolder = must(detail::ScratchFolder::create());
  return kFolder.path();
}

HostTensor filled(DType type, const Extents& shape, double value) {
  HostTensor tensor = must(HostTensor::zeros(type, shape));
  for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, value);
  return tensor;
}

std::vector<double> values_of(const HostTensor& tensor) {
  std::vector<double> values(tensor.size());
  for (i64 i = 0; i < tensor.size(); ++i) values[i] = tensor.get(i);
  return values;
}

bool same_bits(const HostTensor& a, const HostTensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         std::ranges::equal(a.bytes(), b.bytes());
}

}  // namespace tilepipe::testing

// A suite that needs what this machine lacks exits with 77, which CTest shows as skipped.
int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  const auto asks_for = [&](const std::string& suite) {
    return std::ranges::count(std::span(argv, argc), "--test-suite=" + suite) > 0;
  };
  doctest::Context context(argc, argv);
  if (asks_for("gpu")) {
    const auto device = tilepipe::DeviceContext::open(tilepipe::testing::gpu_name());
    if (absl::IsNotFound(device.status())) {
      std::cout << "skipped: " << device.status().message() << '\n';
      return kSkipped;
    }
    if (device.ok() && device->info().arch != "sm_90a")
      context.addFilter("test-case-exclude", "*(Hopper GPU)");
  }
  if (asks_for("golden") && !std::filesystem::is_directory(tilepipe::testing::golden_folder())) {
    std::cout << "skipped: no golden records; set TILEPIPE_GOLDEN\n";
    return kSkipped;
  }
  return context.run();
}
