// What a GPU and the simulator each implement. Users reach it through context.h.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/device/options.h>
#include <tilepipe/runtime/device/ptx_launch.h>
#include <tilepipe/runtime/device/tensor_map.h>
#include <tilepipe/runtime/diagnostics/profile.h>
#include <tilepipe/runtime/diagnostics/report_list.h>
#include <tilepipe/runtime/diagnostics/timeline.h>
#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/operands.h>
#include <tilepipe/runtime/isa/options.h>

namespace tilepipe {
namespace isa::detail {
struct SimulatedKernel;
}  // namespace isa::detail

namespace detail {

struct Architecture;

// A backend's own object, which is destroyed with the last handle.
using Handle = std::shared_ptr<void>;

// How a kernel was built.
struct KernelOrigin {
  CompiledOptions options = {};
  std::string hash = {};
  std::vector<std::string> linked = {};
};

// In blocks. Only the lean launch of a per-item kernel has more than one dimension.
struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;

  i64 blocks() const { return i64{x} * y * z; }
  friend bool operator==(const Grid&, const Grid&) = default;
};

// A compiled kernel, in the form for one backend or the other.
struct KernelImage {
  std::string name;
  std::string cubin = {};  // Or PTX.
  const isa::detail::SimulatedKernel* simulated = nullptr;
  Handle owner = {};  // Keeps `simulated` loaded.
  KernelOrigin origin = {};
};

struct LoadedKernel {
  std::string name;
  isa::detail::KernelFacts facts;
  int resident_blocks = 0;  // That the whole device holds at once.
  Handle code;
  KernelOrigin origin = {};
  const isa::detail::SimulatedKernel* simulated = nullptr;  // If the host's build is what runs.
};

// An entry of PTX text that is no tilepipe kernel.
struct LoadedPtx {
  Handle code;
  std::vector<size_t> param_bytes;
  std::mutex mutex;
  i64 allowed_shared_bytes = 0;  // It only grows, since threads may launch side by side.
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;

  virtual absl::StatusOr<void*> allocate(size_t bytes) = 0;
  virtual void free(void* pointer) = 0;
  // These take their turn in a stream that is not being captured, and are complete when they
  // return.
  virtual absl::Status write(void* stream, void* device, const void* host, size_t bytes) = 0;
  virtual absl::Status read(void* stream, void* host, const void* device, size_t bytes) = 0;
  virtual absl::StatusOr<TensorMap> encode(const TensorMapSpec& spec) = 0;

  // A stream of null is the default one.
  virtual absl::StatusOr<Handle> create_stream() = 0;
  virtual absl::StatusOr<Handle> borrow_stream(void* native) = 0;
  // One that has no other work, and is never captured.
  virtual void* side_stream() = 0;
  virtual absl::Status synchronize(void* stream) = 0;
  virtual absl::Status synchronize_all() = 0;
  virtual absl::Status fill(void* stream, void* device, u8 value, size_t bytes) = 0;
  virtual absl::Status copy(void* stream, void* to, const void* from, size_t bytes) = 0;
  virtual absl::StatusOr<Handle> record_event(void* stream) = 0;
  virtual absl::Status wait_event(void* stream, void* event) = 0;
  virtual absl::StatusOr<double> seconds_between(void* start, void* stop) = 0;
  virtual absl::Status begin_capture(void* stream) = 0;
  virtual absl::StatusOr<Handle> end_capture(void* stream) = 0;
  virtual absl::StatusOr<bool> is_capturing(void* stream) = 0;
  virtual absl::Status replay(void* stream, void* graph) = 0;

  virtual absl::StatusOr<LoadedKernel> load(const KernelImage& image) = 0;
  virtual absl::Status launch(void* stream, const LoadedKernel& kernel, Grid grid,
                              std::span<const u8> params) = 0;
  // These refuse on a `sim:` device. `arguments` points to the bytes of each param.
  virtual absl::StatusOr<std::shared_ptr<LoadedPtx>> load_ptx(const std::string& text,
                                                              const std::string& entry);
  virtual absl::Status launch_ptx(void* stream, LoadedPtx& kernel, const PtxLaunch& shape,
                                  void** arguments);
  virtual std::vector<Timeline> take_timelines() = 0;
  virtual std::vector<Profile> take_profiles() { return {}; }
  virtual ReportList take_reports() { return {}; }
};

absl::StatusOr<std::shared_ptr<Backend>> open_gpu(const DeviceOptions& options);
absl::StatusOr<std::shared_ptr<Backend>> open_simulator(const Architecture& architecture,
                                                        const DeviceOptions& options);
absl::StatusOr<std::shared_ptr<Backend>> open_interpreter(const Architecture& architecture,
                                                          const DeviceOptions& options);

// Refuses what the card would not launch.
absl::Status validate(const std::string& name, const isa::detail::KernelFacts& facts,
                      const Architecture& architecture);

}  // namespace detail
}  // namespace tilepipe
