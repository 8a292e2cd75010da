// What the tests of tuning and determinism share.
#pragma once

#include <cstdlib>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/module.h>
#include <tilepipe/runtime/tuning/mode.h>

#include "tests/runtime/tuning/kernels.h"
#include "tests/support/paths.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {

using Values = std::vector<double>;

inline constexpr DeterministicMode kAtomics = DeterministicMode::kNotGuaranteed;
inline constexpr DeterministicMode kRunToRun = DeterministicMode::kRunToRun;
inline constexpr DeterministicMode kGpuToGpu = DeterministicMode::kGpuToGpu;
inline constexpr double kTwoTo24 = 0x1p24;

// Undoes what a test does to the mode and to the environment.
class Settings {
 public:
  Settings() { set("TILEPIPE_DETERMINISTIC", nullptr); }
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;
  ~Settings() {
    set_deterministic_mode(std::nullopt);
    set_global_config({.deterministic = kAtomics}).IgnoreError();
    for (const auto& [name, value] : before_) assign(name, value ? value->c_str() : nullptr);
  }

  // Null unsets.
  void set(const std::string& name, const char* value) {
    const char* old = std::getenv(name.c_str());
    before_.try_emplace(name, old == nullptr ? std::nullopt : std::optional<std::string>(old));
    assign(name, value);
  }

 private:
  static void assign(const std::string& name, const char* value) {
    value == nullptr ? unsetenv(name.c_str()) : setenv(name.c_str(), value, 1);
  }

  std::map<std::string, std::optional<std::string>> before_;
};

inline const Module& test_module() {
  static const Module kModule =
      Module::built_in("kernels.h", must(read_file(source_file("tests/runtime/tuning/kernels.h"))) +
                                        "using namespace tilepipe;\nusing namespace testing;");
  return kModule;
}

inline DeviceTensor upload(const DeviceContext& device, DType type, const Values& values,
                           const Extents& shape = {}) {
  return must(device.upload(
      must(HostTensor::of(type, shape.empty() ? Extents{std::ssize(values)} : shape, values))));
}

inline Values read_values(const DeviceTensor& tensor) { return values_of(must(tensor.download())); }

template <class T> GlobalPtr<T> pointer_to(const DeviceTensor& tensor) {
  return {reinterpret_cast<u64>(tensor.view().data)};
}

inline Values normal_values(DType type, i64 count, u64 seed) {
  return values_of(must(HostTensor::normal(type, {count}, seed)));
}

// Another schedule, and from 1 to 132 SMs.
inline DeviceContext shuffled_simulator(int run) {
  constexpr int kSms[] = {4, 1, 132, 7, 2};
  return simulator({.sms = kSms[run % 5], .seed = static_cast<u64>(run)});
}

}  // namespace tilepipe::testing
