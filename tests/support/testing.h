// What all tests share.
//
//   DEVICE_TEST("adds") { DeviceTensor x = must(device.upload(...)); REQUIRE_OK(...); }
#pragma once

#include <filesystem>
#include <ostream>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include <tilepipe/runtime/device/context.h>

#define REQUIRE_OK(...) REQUIRE_EQ((__VA_ARGS__).ToString(), std::string("OK"))
// Checks that a status or a StatusOr is an error whose message holds `text`.
#define CHECK_REFUSED(result, text) \
  tilepipe::testing::check_refused(result, text, __FILE__, __LINE__)

// One body, run with `device` as the simulator and, in the suite "gpu", as `gpu()`.
#define DEVICE_TEST(name) DEVICE_TEST_AS(name, " (GPU)", DOCTEST_ANONYMOUS(device_test_))
// The same, but skipped on a GPU of another architecture.
#define HOPPER_TEST(name) DEVICE_TEST_AS(name, " (Hopper GPU)", DOCTEST_ANONYMOUS(device_test_))
#define DEVICE_TEST_AS(name, suffix, body)                                               \
  static void body(const tilepipe::DeviceContext& device);                               \
  TEST_CASE(name) { body(tilepipe::testing::simulator()); }                              \
  TEST_CASE(name suffix* doctest::test_suite("gpu")) { body(tilepipe::testing::gpu()); } \
  static void body(const tilepipe::DeviceContext& device)

// A test that reads the records from outside the project.
// NOLINTNEXTLINE(bugprone-macro-parentheses): doctest takes the name as a literal.
#define GOLDEN_TEST(name) TEST_CASE(name* doctest::test_suite("golden"))

namespace tilepipe::testing {

template <class T> T must(absl::StatusOr<T> result) {
  if (!result.ok()) FAIL(result.status().ToString());
  return *std::move(result);
}

void check_refused(const absl::Status& status, const std::string& text, const char* file, int line);
template <class T>
void check_refused(const absl::StatusOr<T>& result, const std::string& text, const char* file,
                   int line) {
  check_refused(result.status(), text, file, line);
}

// With all checks on. Few SMs, so that small products already take several waves.
DeviceContext simulator(const DeviceOptions& options = {.sms = 4});
// A GPU, or the device that $TILEPIPE_TEST_DEVICE names, as ptx:sm90 does in CI.
DeviceContext gpu();
std::string gpu_name();
// The sim: device of an architecture such as "sm90", and its ptx: device if this build has one.
std::vector<DeviceContext> both_simulators(const std::string& arch,
                                           const DeviceOptions& options = {.sms = 4});

// $TILEPIPE_GOLDEN, or ../shared/golden beside the source.
std::filesystem::path golden_folder();
// A fresh folder for this process, removed when it ends.
std::filesystem::path scratch_folder();

HostTensor filled(DType type, const Extents& shape, double value);
std::vector<double> values_of(const HostTensor& tensor);
bool same_bits(const HostTensor& a, const HostTensor& b);

}  // namespace tilepipe::testing
