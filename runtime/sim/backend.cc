// A `sim:` device: the simulated GPU, running the host compiler's build of each kernel.
#include <mutex>

#include <tilepipe/runtime/device/detail/backend.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/sim/gpu.h>
#include <tilepipe/runtime/sim/units/encoded_map.h>

namespace tilepipe::sim {
namespace {

using detail::Handle;

class SimulatorBackend final : public detail::Backend {
 public:
  SimulatorBackend(const detail::Architecture& architecture, const DeviceOptions& options)
      : info_{.name = architecture.simulator,
              .arch = architecture.target,
              .simulated = true,
              .sms = options.sms,
              .smem_bytes = architecture.smem_bytes},
        gpu_(architecture, options) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<void*> allocate(size_t bytes) override {
    const std::lock_guard lock(mutex_);
    return gpu_.allocate(bytes);
  }
  void free(void* pointer) override {
    const std::lock_guard lock(mutex_);
    gpu_.free(pointer);
  }
  absl::Status synchronize_all() override {
    const std::lock_guard lock(mutex_);
    gpu_.synchronize();
    return absl::OkStatus();
  }
  absl::Status write(void* stream, void* device, const void* host, size_t bytes) override {
    return transfer(stream, device, host, bytes, Gpu::Direction::kToDevice);
  }
  absl::Status read(void* stream, void* host, const void* device, size_t bytes) override {
    return transfer(stream, host, device, bytes, Gpu::Direction::kToHost);
  }
  absl::StatusOr<TensorMap> encode(const TensorMapSpec& spec) override { return encode_map(spec); }

  absl::StatusOr<Handle> create_stream() override {
    const std::lock_guard lock(mutex_);
    return Handle(gpu_.create_stream());
  }
  absl::StatusOr<Handle> borrow_stream(void* native) override {
    if (native == nullptr) return Handle();
    return bad_argument("the simulator cannot use the CUDA stream %p", native);
  }
  void* side_stream() override { return side_stream_.get(); }
  absl::Status synchronize(void* stream) override {
    const std::lock_guard lock(mutex_);
    gpu_.synchronize(stream_of(stream));
    return absl::OkStatus();
  }
  absl::Status fill(void* stream, void* device, u8 value, size_t bytes) override {
    const std::lock_guard lock(mutex_);
    return gpu_.fill(stream_of(stream), device, value, bytes);
  }
  absl::Status copy(void* stream, void* to, const void* from, size_t bytes) override {
    const std::lock_guard lock(mutex_);
    return gpu_.copy(stream_of(stream), to, from, bytes, Gpu::Direction::kWithinDevice);
  }
  absl::StatusOr<Handle> record_event(void* stream) override {
    const std::lock_guard lock(mutex_);
    auto event = std::make_shared<Event>();
    Gpu::record(stream_of(stream), *event);
    return Handle(std::move(event));
  }
  absl::Status wait_event(void* stream, void* event) override {
    const std::lock_guard lock(mutex_);
    gpu_.wait(stream_of(stream), *static_cast<Event*>(event));
    return absl::OkStatus();
  }
  absl::StatusOr<double> seconds_between(void* start, void* stop) override {
    const std::lock_guard lock(mutex_);
    const Event& first = *static_cast<Event*>(start);
    const Event& last = *static_cast<Event*>(stop);
    gpu_.synchronize(first);
    gpu_.synchronize(last);
    return std::chrono::duration<double>(*last.time - *first.time).count();
  }

  absl::Status begin_capture(void* stream) override {
    const std::lock_guard lock(mutex_);
    if (stream_of(stream).capture != nullptr)
      return absl::FailedPreconditionError("the stream is already being captured");
    Gpu::begin_capture(stream_of(stream));
    return absl::OkStatus();
  }
  absl::StatusOr<Handle> end_capture(void* stream) override {
    const std::lock_guard lock(mutex_);
    return Handle(Gpu::end_capture(stream_of(stream)));
  }
  absl::StatusOr<bool> is_capturing(void* stream) override {
    const std::lock_guard lock(mutex_);
    return stream_of(stream).capture != nullptr;
  }
  absl::Status replay(void* stream, void* graph) override {
    const std::lock_guard lock(mutex_);
    return gpu_.replay(stream_of(stream), static_cast<Graph*>(graph)->shared_from_this());
  }

  absl::StatusOr<detail::LoadedKernel> load(const detail::KernelImage& image) override {
    return load_host_kernel(image, gpu_.architecture(), info_.sms);
  }
  absl::Status launch(void* stream, const detail::LoadedKernel& kernel, detail::Grid grid,
                      std::span<const u8> params) override {
    TILEPIPE_ASSIGN_OR_RETURN(Launch launch, host_launch(kernel, grid, params));
    const std::lock_guard lock(mutex_);
    return gpu_.launch(stream_of(stream), std::move(launch));
  }

  std::vector<Timeline> take_timelines() override {
    const std::lock_guard lock(mutex_);
    return gpu_.take_timelines();
  }

 private:
  Stream& stream_of(void* handle) {
    return handle == nullptr ? gpu_.default_stream() : *static_cast<Stream*>(handle);
  }

  absl::Status transfer(void* stream, void* to, const void* from, size_t bytes,
                        Gpu::Direction direction) {
    const std::lock_guard lock(mutex_);
    Stream& in = stream_of(stream);
    TILEPIPE_RETURN_IF_ERROR(gpu_.copy(in, to, from, bytes, direction));
    gpu_.synchronize(in);
    return absl::OkStatus();
  }

  DeviceInfo info_;
  std::mutex mutex_;
  Gpu gpu_;
  std::shared_ptr<Stream> side_stream_ = gpu_.create_stream();
};

}  // namespace
}  // namespace tilepipe::sim

namespace tilepipe::detail {

absl::StatusOr<std::shared_ptr<Backend>> open_simulator(const Architecture& architecture,
                                                        const DeviceOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(sim::Gpu::check(options));
  return std::shared_ptr<Backend>(std::make_shared<sim::SimulatorBackend>(architecture, options));
}

}  // namespace tilepipe::detail
