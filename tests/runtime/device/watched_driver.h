// The GPU's backend over the simulated driver, with a table between them that keeps what was asked,
// and fails a call when a test says so.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <tilepipe/runtime/device/detail/gpu_backend.h>
#include <tilepipe/runtime/sim/driver/card.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {

// Starts each test afresh, and checks that it gave everything back.
struct WatchedDriver {
  static constexpr int kSms = 30;

  struct Map {
    CUtensorMapDataType type;
    void* address;
    std::vector<cuuint64_t> dims;
    std::vector<cuuint64_t> strides;
    std::vector<cuuint32_t> box;
    std::vector<cuuint32_t> steps;
    CUtensorMapInterleave interleave;
    CUtensorMapSwizzle swizzle;
    CUtensorMapFloatOOBfill fill;
  };
  struct Launch {
    CUlaunchConfig config;
    std::map<CUlaunchAttributeID, CUlaunchAttributeValue> attributes;
    std::vector<u8> params;
  };

  WatchedDriver() {
    self = this;
// NOLINTBEGIN(bugprone-macro-parentheses): it names a member.
#define TILEPIPE_WATCH(function)                                                              \
  table.function = [](auto... args) {                                                         \
    const auto failure = self->failures.find(#function);                                      \
    return failure == self->failures.end() ? self->inner.function(args...) : failure->second; \
  };
    // NOLINTEND(bugprone-macro-parentheses)
    TILEPIPE_DRIVER_FUNCTIONS(TILEPIPE_WATCH)
#undef TILEPIPE_WATCH
    watch_device();
    watch_work();
  }
  WatchedDriver(const WatchedDriver&) = delete;
  WatchedDriver& operator=(const WatchedDriver&) = delete;
  ~WatchedDriver() {
    CHECK_EQ(card->live_objects(), 0);
    CHECK_EQ(card->context_users, 0);
  }

  absl::StatusOr<DeviceContext> try_open(const DeviceOptions& options) const {
    const auto backend = std::make_shared<detail::GpuBackend>(
        table, options, DeviceInfo{.name = {}, .arch = {}, .ptx = takes_ptx});
    TILEPIPE_RETURN_IF_ERROR(backend->open());
    return detail::DeviceAccess::on(backend);
  }
  DeviceContext open(DeviceOptions options = {}) const {
    options.ordinal = card->ordinal;
    return must(try_open(options));
  }

  static const detail::Driver& driver() { return sim::driver::simulated_driver(); }
  static CUcontext current_context() {
    CUcontext context = nullptr;
    driver().cuCtxGetCurrent(&context);
    return context;
  }
  // Captures as the CUDA runtime does by default, and says whether the capture came out whole.
  static bool in_global_capture(const Stream& stream, absl::FunctionRef<absl::Status()> work) {
    auto* const native = static_cast<CUstream>(stream.native());
    driver().cuCtxSetCurrent(nullptr);
    REQUIRE_OK(stream.synchronize());  // Which leaves its context current.
    REQUIRE_EQ(driver().cuStreamBeginCapture(native, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
    REQUIRE_OK(work());
    CUgraph graph = nullptr;
    return driver().cuStreamEndCapture(native, &graph) == CUDA_SUCCESS &&
           driver().cuGraphDestroy(graph) == CUDA_SUCCESS;
  }
  // Of the kernel that was loaded last.
  const isa::detail::Probe& probe() const {
    return *bit_cast<const isa::detail::Probe*>(last_variable);
  }

  static inline WatchedDriver* self = nullptr;
  std::shared_ptr<sim::driver::Card> card =
      sim::driver::Card::install(detail::kArchitectures[0], {.sms = kSms});
  detail::Driver inner = driver();
  detail::Driver table = driver();

  // A test sets these.
  int driver_version = CUDA_VERSION;
  int major = 9;
  bool takes_ptx = true;
  std::map<std::string, CUresult> failures;  // By the function's name, without a version suffix.
  std::function<void()> on_launch;           // In place of the kernel.

  Map map{};
  std::vector<Launch> launches;
  CUdeviceptr last_variable = 0;

 private:
  void watch_device() {
    inner.cuDriverGetVersion = [](int* version) {
      *version = self->driver_version;
      return CUDA_SUCCESS;
    };
    inner.cuDeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice device) {
      const CUresult result = driver().cuDeviceGetAttribute(value, which, device);
      if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = self->major;
      return result;
    };
    inner.cuModuleGetGlobal = [](CUdeviceptr* address, auto... rest) {
      const CUresult result = driver().cuModuleGetGlobal(address, rest...);
      self->last_variable = *address;
      return result;
    };
  }

  void watch_work() {
    inner.cuTensorMapEncodeTiled = [](auto out, auto type, auto rank, auto address, auto dims,
                                      auto strides, auto box, auto steps, auto interleave,
                                      auto swizzle, auto promotion, auto fill) {
      self->map = {type,
                   address,
                   {dims, dims + rank},
                   {strides, strides + rank - 1},
                   {box, box + rank},
                   {steps, steps + rank},
                   interleave,
                   swizzle,
                   fill};
      return driver().cuTensorMapEncodeTiled(out, type, rank, address, dims, strides, box, steps,
                                             interleave, swizzle, promotion, fill);
    };
    inner.cuLaunchKernelEx = [](const CUlaunchConfig* config, CUfunction function, void** params,
                                void** extra) {
      size_t offset = 0;
      size_t bytes = 0;
      driver().cuFuncGetParamInfo(function, 0, &offset, &bytes);
      const auto* first = static_cast<const u8*>(params[0]);
      Launch& launch = self->launches.emplace_back(Launch{*config, {}, {first, first + bytes}});
      for (const CUlaunchAttribute& each : std::span(config->attrs, config->numAttrs))
        launch.attributes[each.id] = each.value;
      if (!self->on_launch) return driver().cuLaunchKernelEx(config, function, params, extra);
      self->on_launch();
      return CUDA_SUCCESS;
    };
  }
};

}  // namespace tilepipe::testing
