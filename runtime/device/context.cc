#include <mutex>

#include <absl/container/flat_hash_map.h>

#include <tilepipe/runtime/device/context.h>
#include <tilepipe/runtime/device/detail/architecture.h>
#include <tilepipe/runtime/diagnostics/detail/check_limits.h>

namespace tilepipe {
namespace detail {

struct DeviceState {
  // A slot has its own lock, so that different kernels compile side by side.
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<const LoadedKernel> kernel;
  };

  std::shared_ptr<Backend> backend;
  bool checks = false;  // Whether it is a simulator that has them on.
  std::mutex mutex;
  absl::flat_hash_map<std::string, std::unique_ptr<Slot>> kernels;
};

DeviceContext DeviceAccess::on(std::shared_ptr<Backend> backend) {
  auto state = std::make_shared<DeviceState>();
  state->backend = std::move(backend);
  return DeviceContext(std::move(state));
}

Backend& DeviceAccess::backend(const DeviceContext& device) { return *device.state_->backend; }

Stream DeviceAccess::side_stream(const DeviceContext& device) {
  return {device, Handle(Handle(), backend(device).side_stream())};
}

absl::StatusOr<std::shared_ptr<const LoadedKernel>> DeviceAccess::kernel(
    const DeviceContext& device, const std::string& key,
    absl::FunctionRef<absl::StatusOr<KernelImage>()> build) {
  DeviceState& state = *device.state_;
  DeviceState::Slot* slot = nullptr;
  {
    const std::lock_guard lock(state.mutex);
    std::unique_ptr<DeviceState::Slot>& entry = state.kernels[key];
    if (entry == nullptr) entry = std::make_unique<DeviceState::Slot>();
    slot = entry.get();
  }
  const std::lock_guard lock(slot->mutex);
  if (slot->kernel == nullptr) {
    TILEPIPE_ASSIGN_OR_RETURN(const KernelImage image, build());
    TILEPIPE_ASSIGN_OR_RETURN(LoadedKernel loaded, state.backend->load(image));
    loaded.origin = image.origin;
    slot->kernel = std::make_shared<const LoadedKernel>(std::move(loaded));
  }
  return slot->kernel;
}

absl::Status require_arch(const DeviceContext& device, const std::string& op,
                          const std::string& arch) {
  const DeviceInfo& info = device.info();
  if (info.arch == arch) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrFormat("%s needs an %s device, and %s is %s", op, arch, info.name, info.arch));
}

absl::Status validate(const std::string& name, const isa::detail::KernelFacts& facts,
                      const Architecture& architecture) {
  const BlockShape& shape = facts.shape;
  if (shape.threads < 1 || shape.threads > kMaxBlockThreads) {
    return bad_argument("%s has %d threads in a block; the card takes 1 to 1024", name,
                        shape.threads);
  }
  if (shape.cluster < 1 || shape.cluster > kMaxClusterBlocks) {
    return bad_argument("%s has %d blocks in a cluster; the card takes 1 to 8", name,
                        shape.cluster);
  }
  if (shape.blocks_per_sm < 1 || shape.blocks_per_sm > architecture.blocks_per_sm ||
      shape.blocks_per_sm * shape.threads > architecture.threads_per_sm) {
    return bad_argument(
        "%s wants %d blocks of %d threads on an SM; the card holds 1 to %d blocks and %d threads",
        name, shape.blocks_per_sm, shape.threads, architecture.blocks_per_sm,
        architecture.threads_per_sm);
  }
  if (facts.smem_bytes > architecture.smem_bytes) {
    return bad_argument("%s needs %d bytes of shared memory; the card has %d", name,
                        facts.smem_bytes, architecture.smem_bytes);
  }
  return absl::OkStatus();
}

}  // namespace detail

namespace {

detail::Backend& backend_of(const DeviceContext& device) {
  return detail::DeviceAccess::backend(device);
}

absl::StatusOr<std::shared_ptr<detail::Backend>> open_backend(const std::string& name,
                                                              const DeviceOptions& options) {
  const detail::Architecture* architecture = detail::find_architecture(name);
  if (name != "gpu" && (architecture == nullptr || name == architecture->target)) {
    return bad_argument(
        "the device is '%s'; it must be gpu, sim:sm90, sim:sm100 or sim:sm120, or ptx:sm90, "
        "ptx:sm100 or ptx:sm120",
        name);
  }
  const bool runs_ptx = architecture != nullptr && name == architecture->interpreter;
  if (options.profile && !runs_ptx)
    return bad_argument("the device is %s; a profile needs a ptx: device, such as ptx:sm90", name);
  if (architecture != nullptr && !runs_ptx) return detail::open_simulator(*architecture, options);
  if (!(options.wait_limit_seconds > 0 && options.wait_limit_seconds <= 3600)) {
    return bad_argument("wait_limit_seconds is %g; it must be above 0 and at most 3600",
                        options.wait_limit_seconds);
  }
  return runs_ptx ? detail::open_interpreter(*architecture, options) : detail::open_gpu(options);
}

absl::Status refuse_in_capture(const Stream& stream, const char* what) {
  TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, stream.is_capturing());
  if (!capturing) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("%s waits for its stream, so it cannot be captured", what));
}

absl::Status other_device(const char* what) {
  return bad_argument("the %s belongs to another device", what);
}

}  // namespace

absl::StatusOr<DeviceContext> DeviceContext::open(const std::string& name,
                                                  const DeviceOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(std::shared_ptr<detail::Backend> backend, open_backend(name, options));
  DeviceContext device = detail::DeviceAccess::on(std::move(backend));
  device.state_->checks = options.checks && device.info().simulated;
  return device;
}

absl::Status DeviceContext::check_launch_size(u64 bytes) const {
  if (!state_->checks || bytes <= detail::kMaxCheckedBytes) return absl::OkStatus();
  Report report = detail::too_large_to_check();
  absl::StrAppendFormat(&report.headline, ", and it would touch at least %d bytes", bytes);
  return report.to_status();
}

absl::StatusOr<DeviceContext> DeviceContext::gpu_or_simulator(const DeviceOptions& options) {
  absl::StatusOr<DeviceContext> gpu = open("gpu", options);
  return absl::IsNotFound(gpu.status()) ? open("sim:sm90", options) : gpu;
}

const DeviceInfo& DeviceContext::info() const { return state_->backend->info(); }

Stream DeviceContext::stream() const { return {*this, nullptr}; }

absl::StatusOr<Stream> DeviceContext::create_stream() const {
  TILEPIPE_ASSIGN_OR_RETURN(detail::Handle handle, state_->backend->create_stream());
  return Stream(*this, std::move(handle));
}

absl::StatusOr<Stream> DeviceContext::borrow_stream(void* native) const {
  TILEPIPE_ASSIGN_OR_RETURN(detail::Handle handle, state_->backend->borrow_stream(native));
  return Stream(*this, std::move(handle));
}

absl::StatusOr<DeviceBuffer> DeviceContext::allocate(size_t bytes) const {
  if (bytes > size_t{1} << 48)
    return bad_argument("a buffer of %d bytes exceeds the limit of 2^48", bytes);
  void* pointer = nullptr;
  if (bytes > 0) {
    TILEPIPE_ASSIGN_OR_RETURN(pointer, state_->backend->allocate(bytes));
  }
  return DeviceBuffer(pointer, bytes, *this);
}

absl::StatusOr<DeviceTensor> DeviceContext::allocate(DType type, Extents shape) const {
  TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, byte_size(type, shape));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer buffer, allocate(static_cast<size_t>(bytes)));
  return DeviceTensor(std::move(buffer), type, std::move(shape));
}

absl::StatusOr<DeviceTensor> DeviceContext::upload(const HostTensor& tensor) const {
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor result, allocate(tensor.dtype(), tensor.shape()));
  TILEPIPE_RETURN_IF_ERROR(
      detail::DeviceAccess::side_stream(*this).write(result.view().data, tensor.bytes()));
  return result;
}

absl::Status DeviceContext::synchronize() const { return state_->backend->synchronize_all(); }

absl::Status DeviceContext::write(void* device, std::span<const u8> host) const {
  if (host.empty()) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(synchronize());
  return detail::DeviceAccess::side_stream(*this).write(device, host);
}

absl::Status DeviceContext::read(std::span<u8> host, const void* device) const {
  if (host.empty()) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(synchronize());
  return detail::DeviceAccess::side_stream(*this).read(host, device);
}

absl::StatusOr<TensorMap> DeviceContext::encode(const TensorMapSpec& spec) const {
  TILEPIPE_RETURN_IF_ERROR(validate(spec));
  return state_->backend->encode(spec);
}

std::vector<Timeline> DeviceContext::take_timelines() const {
  return state_->backend->take_timelines();
}

ReportList DeviceContext::take_reports() const { return state_->backend->take_reports(); }

std::vector<Profile> DeviceContext::take_profiles() const {
  return state_->backend->take_profiles();
}

void DeviceBuffer::Free::operator()(void* pointer) const { backend_of(device).free(pointer); }

absl::StatusOr<HostTensor> DeviceTensor::download() const {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor result, HostTensor::zeros(view_.dtype, view_.shape));
  TILEPIPE_RETURN_IF_ERROR(buffer_.device().read(result.bytes(), view_.data));
  return result;
}

absl::StatusOr<double> Event::seconds_since(const Event& start) const {
  if (start.device_ != device_) return other_device("first event");
  return backend_of(device_).seconds_between(start.handle_.get(), handle_.get());
}

absl::Status Stream::synchronize() const { return backend_of(device_).synchronize(native()); }

absl::Status Stream::fill(void* device, u8 value, size_t bytes) const {
  return bytes == 0 ? absl::OkStatus() : backend_of(device_).fill(native(), device, value, bytes);
}

absl::Status Stream::copy(void* to, const void* from, size_t bytes) const {
  return bytes == 0 ? absl::OkStatus() : backend_of(device_).copy(native(), to, from, bytes);
}

absl::Status Stream::write(void* device, std::span<const u8> host) const {
  if (host.empty()) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(refuse_in_capture(*this, "a write from the host"));
  return backend_of(device_).write(native(), device, host.data(), host.size());
}

absl::Status Stream::read(std::span<u8> host, const void* device) const {
  if (host.empty()) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(refuse_in_capture(*this, "a read to the host"));
  return backend_of(device_).read(native(), host.data(), device, host.size());
}

absl::StatusOr<Event> Stream::record() const {
  TILEPIPE_ASSIGN_OR_RETURN(detail::Handle handle, backend_of(device_).record_event(native()));
  return Event(device_, std::move(handle));
}

absl::Status Stream::wait(const Event& event) const {
  if (event.device_ != device_) return other_device("event");
  return backend_of(device_).wait_event(native(), event.handle_.get());
}

absl::StatusOr<Graph> Stream::capture(absl::FunctionRef<absl::Status()> work) const {
  if (native() == nullptr)
    return bad_argument("the default stream cannot be captured; use create_stream()");
  TILEPIPE_RETURN_IF_ERROR(backend_of(device_).begin_capture(native()));
  const absl::Status worked = work();
  absl::StatusOr<detail::Handle> graph = backend_of(device_).end_capture(native());
  TILEPIPE_RETURN_IF_ERROR(worked);
  TILEPIPE_RETURN_IF_ERROR(graph.status());
  return Graph(device_, *std::move(graph));
}

absl::StatusOr<bool> Stream::is_capturing() const {
  return backend_of(device_).is_capturing(native());
}

absl::Status Stream::launch(const Graph& graph) const {
  if (graph.device_ != device_) return other_device("graph");
  return backend_of(device_).replay(native(), graph.handle_.get());
}

}  // namespace tilepipe
