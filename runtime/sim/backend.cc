// The simulator as a device. Work runs as it is given, one piece at a time.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <limits>
#include <mutex>
#include <optional>
#include <thread>

#include <tilepipe/runtime/device/backend.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/sim/encoded_map.h>
#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

using detail::Handle;
using Work = std::function<absl::Status()>;
using Time = std::chrono::steady_clock::time_point;

// A cluster of the built-in kernels keeps four warpgroups' MMAs in flight.
constexpr int kUsefulHostThreads = 4;

struct SimulatedStream {
  std::optional<std::vector<Work>> captured;
};

// Kernels may take `Params` to be aligned as a tensor map is.
using ParamBytes = std::vector<TensorMap>;

int blocks_per_sm(const isa::detail::KernelFacts& facts, int smem_bytes) {
  // How many registers the compiler really uses is unknown here, so only the promised blocks count.
  constexpr int kReserved = kSmemStart;
  return std::min(facts.shape.blocks_per_sm,
                  (smem_bytes + kReserved) / (facts.smem_bytes + kReserved));
}

class SimulatorBackend final : public detail::Backend {
 public:
  SimulatorBackend(const detail::Architecture& architecture, const DeviceOptions& options)
      : architecture_(architecture),
        options_(options),
        info_{.name = architecture.simulator,
              .arch = architecture.target,
              .simulated = true,
              .sms = options.sms,
              .smem_bytes = architecture.smem_bytes} {
    if (options_.host_threads == 0) {
      options_.host_threads =
          std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kUsefulHostThreads);
    }
  }

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<void*> allocate(size_t bytes) override {
    const std::lock_guard lock(mutex_);
    if (void* pointer = memory_.allocate(bytes)) return pointer;
    return absl::ResourceExhaustedError(
        absl::StrFormat("the host cannot reserve %d bytes for the simulator", bytes));
  }
  void free(void* pointer) override {
    const std::lock_guard lock(mutex_);
    memory_.free(pointer);
  }
  absl::Status write(void* device, const void* host, size_t bytes) override {
    const std::lock_guard lock(mutex_);
    TILEPIPE_RETURN_IF_ERROR(claim(device, bytes, true));
    std::memcpy(device, host, bytes);
    return absl::OkStatus();
  }
  absl::Status read(void* host, const void* device, size_t bytes) override {
    const std::lock_guard lock(mutex_);
    TILEPIPE_RETURN_IF_ERROR(claim(device, bytes, false));
    std::memcpy(host, device, bytes);
    return absl::OkStatus();
  }
  absl::StatusOr<TensorMap> encode(const TensorMapSpec& spec) override { return encode_map(spec); }

  absl::StatusOr<Handle> create_stream() override {
    return Handle(std::make_shared<SimulatedStream>());
  }
  absl::Status synchronize(void* /*stream*/) override { return absl::OkStatus(); }
  absl::Status fill(void* stream, void* device, u8 value, size_t bytes) override {
    return enqueue(stream, [=, this]() -> absl::Status {
      TILEPIPE_RETURN_IF_ERROR(claim(device, bytes, true));
      std::memset(device, value, bytes);
      return absl::OkStatus();
    });
  }
  absl::Status copy(void* stream, void* to, const void* from, size_t bytes) override {
    return enqueue(stream, [=, this]() -> absl::Status {
      TILEPIPE_RETURN_IF_ERROR(claim(from, bytes, false));
      TILEPIPE_RETURN_IF_ERROR(claim(to, bytes, true));
      std::memmove(to, from, bytes);
      return absl::OkStatus();
    });
  }
  absl::StatusOr<Handle> record_event(void* /*stream*/) override {
    return Handle(std::make_shared<Time>(std::chrono::steady_clock::now()));
  }
  absl::Status wait_event(void* /*stream*/, void* /*event*/) override { return absl::OkStatus(); }
  absl::StatusOr<double> seconds_between(void* start, void* stop) override {
    return std::chrono::duration<double>(*static_cast<Time*>(stop) - *static_cast<Time*>(start))
        .count();
  }

  absl::Status begin_capture(void* stream) override {
    const std::lock_guard lock(mutex_);
    auto& captured = static_cast<SimulatedStream*>(stream)->captured;
    if (captured) return absl::FailedPreconditionError("the stream is already being captured");
    captured.emplace();
    return absl::OkStatus();
  }
  absl::StatusOr<Handle> end_capture(void* stream) override {
    const std::lock_guard lock(mutex_);
    auto captured = std::exchange(static_cast<SimulatedStream*>(stream)->captured, std::nullopt);
    return Handle(
        std::make_shared<std::vector<Work>>(std::move(captured).value_or(std::vector<Work>())));
  }
  absl::StatusOr<bool> is_capturing(void* stream) override {
    const std::lock_guard lock(mutex_);
    return stream != nullptr && static_cast<SimulatedStream*>(stream)->captured.has_value();
  }
  absl::Status replay(void* stream, void* graph) override {
    for (const Work& work : *static_cast<std::vector<Work>*>(graph))
      TILEPIPE_RETURN_IF_ERROR(enqueue(stream, work));
    return absl::OkStatus();
  }

  absl::StatusOr<detail::LoadedKernel> load(const detail::KernelImage& image) override {
    const isa::detail::KernelFacts& facts = image.simulated->facts;
    TILEPIPE_RETURN_IF_ERROR(detail::validate(image.name, facts, architecture_));
    const int resident = info_.sms * blocks_per_sm(facts, info_.smem_bytes) / facts.shape.cluster *
                         facts.shape.cluster;
    if (resident == 0) {
      return bad_argument("%s has clusters of %d blocks, which %d SMs cannot hold", image.name,
                          facts.shape.cluster, info_.sms);
    }
    return detail::LoadedKernel{image.name, facts, resident,
                                std::make_shared<detail::KernelImage>(image)};
  }

  absl::Status launch(void* stream, const detail::LoadedKernel& kernel, detail::Grid grid,
                      std::span<const u8> params) override {
    if (grid.blocks() > std::numeric_limits<int>::max())
      return bad_argument("the grid has %d blocks; the simulator takes fewer than 2^31",
                          grid.blocks());
    const auto blocks = static_cast<int>(grid.blocks());
    ParamBytes copy(ceil_div(params.size(), sizeof(TensorMap)));
    std::memcpy(copy.data(), params.data(), params.size());
    return enqueue(stream, [this, kernel, blocks, copy = std::move(copy)] {
      return run(kernel, blocks, copy);
    });
  }

  std::vector<Timeline> take_timelines() override {
    const std::lock_guard lock(mutex_);
    return std::exchange(timelines_, {});
  }

 private:
  absl::Status claim(const void* device, size_t bytes, bool writes) {
    const auto address = reinterpret_cast<u64>(device);
    const GlobalMemory::Allocation* allocation = memory_.find(address, bytes);
    if (allocation == nullptr)
      return bad_argument("the %d bytes at %p are not inside a buffer of this device", bytes,
                          device);
    if (writes && options_.checks) allocation->mark_written(address, bytes);
    return absl::OkStatus();
  }

  absl::Status enqueue(void* stream, Work work) {
    const std::lock_guard lock(mutex_);
    auto* simulated = static_cast<SimulatedStream*>(stream);
    if (simulated == nullptr || !simulated->captured) return work();
    simulated->captured->push_back(std::move(work));
    return absl::OkStatus();
  }

  absl::Status run(const detail::LoadedKernel& kernel, int blocks, const ParamBytes& params) {
    Launch launch{.kernel = static_cast<const detail::KernelImage*>(kernel.code.get())->simulated,
                  .name = kernel.name,
                  .architecture = architecture_,
                  .blocks = blocks,
                  .params = {reinterpret_cast<const u8*>(params.data()),
                             static_cast<size_t>(kernel.facts.params_bytes)},
                  .resident_clusters = kernel.resident_blocks / kernel.facts.shape.cluster,
                  .seed = options_.seed,
                  .checks = options_.checks,
                  .host_threads = options_.host_threads,
                  .progress = options_.progress};
    if (options_.trace) {
      launch.timeline = &timelines_.emplace_back();
      launch.timeline->kernel = kernel.name;
    }
    return Machine(std::move(launch), memory_, fibers_).run();
  }

  detail::Architecture architecture_;
  DeviceOptions options_;
  DeviceInfo info_;
  std::mutex mutex_;
  GlobalMemory memory_;
  FiberPool fibers_;
  std::vector<Timeline> timelines_;
};

}  // namespace
}  // namespace tilepipe::sim

namespace tilepipe::detail {

absl::StatusOr<std::shared_ptr<Backend>> open_simulator(const Architecture& architecture,
                                                        const DeviceOptions& options) {
  if (options.sms < 1 || options.sms > 1024)
    return bad_argument("sms is %d; the simulator takes 1 to 1024", options.sms);
  if (options.host_threads < 0 || options.host_threads > 64) {
    return bad_argument("host_threads is %d; the simulator takes 0 to 64", options.host_threads);
  }
  return std::shared_ptr<Backend>(std::make_shared<sim::SimulatorBackend>(architecture, options));
}

}  // namespace tilepipe::detail
