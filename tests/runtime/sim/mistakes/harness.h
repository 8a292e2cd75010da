// Runs a kernel of this folder on fresh buffers.
#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/runtime/sim/mistakes/params.h"
#include "tests/support/testing.h"

namespace tilepipe::mistakes {

using testing::must;

inline constexpr u64 kSeeds = 12;
inline constexpr int kSms = 4;

inline DeviceContext seeded(u64 seed, const std::string& name = "sim:sm90") {
  return must(DeviceContext::open(name, {.sms = kSms, .seed = seed}));
}

struct Outcome {
  absl::Status status;
  std::vector<double> output;
};

inline Outcome launch(const DeviceContext& device, const Kernel& kernel, int blocks,
                      std::string_view mistake) {
  static const HostTensor kInput = [] {
    HostTensor values = must(HostTensor::zeros(DType::kBf16, {kInputRows, kCols}));
    for (int i = 0; i < values.size(); ++i) values.set(i, input(i));
    return values;
  }();
  const auto zeros = [&](DType type, const Extents& shape) {
    return must(device.upload(must(HostTensor::zeros(type, shape))));
  };
  const auto address = [](const DeviceTensor& t) { return reinterpret_cast<u64>(t.view().data); };
  const DeviceTensor in = must(device.upload(kInput));
  const DeviceTensor out = zeros(DType::kF32, {kOutputRows, kCols});
  const DeviceTensor flags = zeros(DType::kU32, {kCols});
  const DeviceTensor unwritten = must(device.allocate(DType::kU32, {kCols}));

  Params p{};
  const auto attach = [&](const TensorRef& tensor, auto&... matrices) {
    for (const absl::Status& status : {bind(device, "matrix", tensor, matrices)...})
      REQUIRE_OK(status);
  };
  attach(in, p.rows, p.rows_along_m, p.rows_along_n, p.a, p.b);
  attach(in.view().slice(0, 0, kShortRows), p.short_rows);
  attach(out, p.sink, p.reload);
  p.in = {address(in)};
  p.out = {address(out)};
  p.flags = {address(flags)};
  p.unwritten = {address(unwritten)};
  p.mistake = mistake;
  absl::Status status = kernel.launch(device.stream(), blocks, p);
  return {std::move(status), testing::values_of(must(out.download()))};
}

template <class K> Outcome run(const DeviceContext& device, std::string_view mistake = "") {
  return launch(device, must(load_kernel<K>(device)), K::kBlocks, mistake);
}

template <class K> int wrong_values(const Outcome& outcome) {
  int wrong = 0;
  for (int i = 0; i < std::ssize(outcome.output); ++i)
    wrong += outcome.output[i] != (i < K::kOutputs ? K::expected(i) : 0);
  return wrong;
}

inline Report report_of(const Outcome& outcome) {
  std::optional<Report> report = Report::from(outcome.status);
  if (!report) FAIL("no report: ", outcome.status.ToString());
  return *std::move(report);
}

// Each "file:line" that a `blame:` comment ties to this name.
inline std::vector<std::string> blamed_lines(const std::string& name) {
  const std::filesystem::path root = TILEPIPE_SOURCE_DIR;
  std::vector<std::string> lines;
  for (const auto& entry :
       std::filesystem::directory_iterator(root / "tests/runtime/sim/mistakes")) {
    std::ifstream file(entry.path());
    bool named = false;
    std::string text;
    for (int number = 1; std::getline(file, text); ++number) {
      std::istringstream words(text);
      std::string word;
      if (words >> word && word == "//") {
        if (!(words >> word) || word != "blame:") continue;
        while (words >> word) named |= word == name;
      } else if (std::exchange(named, false)) {
        lines.push_back(entry.path().lexically_relative(root).string() + ":" +
                        std::to_string(number));
      }
    }
  }
  return lines;
}

// The status is a report of this kind, which names every line that is blamed for `blamed`.
inline void check_blames(const absl::Status& status, ReportKind kind,
                         const std::string& blamed = "") {
  INFO(status.ToString());
  CHECK_EQ(name_of(report_of({status, {}}).kind), name_of(kind));
  if (blamed.empty()) return;
  const std::vector<std::string> lines = blamed_lines(blamed);
  REQUIRE_FALSE(lines.empty());
  for (const std::string& line : lines)
    CHECK_REFUSED(status, line.substr(line.rfind('/') + 1) + ":");
}

// Calls `test(device, kernel)` on `sim:` and on `ptx:`, under a few seeds. K is `name` in `header`.
template <class K, class F> void on_both_devices(const char* header, const char* name, F test) {
  static const Module kModule = must(
      Module::from_file(std::string(TILEPIPE_SOURCE_DIR "/tests/runtime/sim/mistakes/") + header));
  for (u64 seed = 0; seed < 4; ++seed) {
    for (const DeviceContext& device :
         testing::both_simulators("sm90", {.sms = kSms, .seed = seed})) {
      const bool ptx = device.info().ptx;
      INFO("ptx: ", ptx, ", seed: ", seed);
      test(device, must(ptx ? kModule.kernel(device, std::string("tilepipe::mistakes::") + name)
                            : load_kernel<K>(device)));
    }
  }
}

inline DeviceTensor zeros_on(const DeviceContext& device, DType type, i64 count) {
  return must(device.upload(must(HostTensor::zeros(type, {count}))));
}

template <class T> GlobalPtr<T> start_of(const DeviceTensor& tensor) {
  return {bit_cast<u64>(tensor.view().data)};
}

}  // namespace tilepipe::mistakes
