// `DeviceContext`: a GPU or a simulated one, with its memory, streams and kernels.
//
//   TILEPIPE_ASSIGN_OR_RETURN(DeviceContext device, DeviceContext::open("sim:sm90"));
//   TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor a, device.upload(host_a));
//   TILEPIPE_RETURN_IF_ERROR(gemm(a, b, d, device.stream()));
//   TILEPIPE_ASSIGN_OR_RETURN(HostTensor result, d.download());
//
// Copies of a context are the same device, and any thread may use one. Whatever it makes keeps it
// alive.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <tilepipe/runtime/device/detail/backend.h>
#include <tilepipe/runtime/device/options.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/device/tensor.h>
#include <tilepipe/runtime/device/tensor_map.h>
#include <tilepipe/runtime/diagnostics/profile.h>
#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/diagnostics/report_list.h>
#include <tilepipe/runtime/diagnostics/timeline.h>

namespace tilepipe {

class DeviceBuffer;
class DeviceTensor;
class Stream;

namespace detail {
struct DeviceState;
struct DeviceAccess;
}  // namespace detail

class DeviceContext {
 public:
  // "gpu"; "sim:sm90", "sim:sm100" or "sim:sm120", which run a kernel's source on the CPU; or the
  // same with "ptx:", which run the PTX that was compiled for the GPU. None falls back to another.
  static absl::StatusOr<DeviceContext> open(const std::string& name,
                                            const DeviceOptions& options = {});
  // For tools and examples: the GPU if there is a supported one, else the simulator. Tell the user
  // which, since one is a million times slower.
  static absl::StatusOr<DeviceContext> gpu_or_simulator(const DeviceOptions& options = {});

  const DeviceInfo& info() const;

  // The default stream.
  Stream stream() const;
  absl::StatusOr<Stream> create_stream() const;
  // Borrows a `cudaStream_t` or `CUstream` of this GPU's primary context, which is the one that the
  // CUDA runtime uses.
  absl::StatusOr<Stream> borrow_stream(void* native) const;

  // The contents are undefined until written.
  absl::StatusOr<DeviceBuffer> allocate(size_t bytes) const;
  absl::StatusOr<DeviceTensor> allocate(DType type, Extents shape) const;
  absl::StatusOr<DeviceTensor> upload(const HostTensor& tensor) const;

  // Waits for all the device's work. During `Stream::capture`, or a capture of a stream from
  // `create_stream`, it waits for every other `Stream` instead, and the capture survives. It breaks
  // any other capture, as every wait for a whole GPU does.
  absl::Status synchronize() const;
  // These copies begin with that wait, and are complete when they return.
  absl::Status write(void* device, std::span<const u8> host) const;
  absl::Status read(std::span<u8> host, const void* device) const;

  absl::StatusOr<TensorMap> encode(const TensorMapSpec& spec) const;

  // A simulator with checks reports a launch that touches too much global memory, but only when it
  // gets that far. This gives that report at once, for a launch that is sure to touch `bytes`.
  absl::Status check_launch_size(u64 bytes) const;

  // Of the launches since the last call, if the device was opened with `trace`.
  std::vector<Timeline> take_timelines() const;
  // The same with `profile`.
  std::vector<Profile> take_profiles() const;
  // The errors and warnings of foreign kernels since the last call.
  ReportList take_reports() const;

  friend bool operator==(const DeviceContext&, const DeviceContext&) = default;

 private:
  friend struct detail::DeviceAccess;
  explicit DeviceContext(std::shared_ptr<detail::DeviceState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::DeviceState> state_;
};

// Device memory, aligned to 256 bytes.
class DeviceBuffer {
 public:
  void* data() const { return memory_.get(); }
  size_t size() const { return size_; }
  const DeviceContext& device() const { return memory_.get_deleter().device; }

 private:
  friend DeviceContext;
  struct Free {
    DeviceContext device;
    void operator()(void* pointer) const;
  };
  DeviceBuffer(void* pointer, size_t size, DeviceContext device)
      : memory_(pointer, {std::move(device)}), size_(size) {}

  std::unique_ptr<void, Free> memory_;
  size_t size_;
};

// A row-major tensor that owns its device memory, and passes for a view of itself.
class DeviceTensor {
 public:
  const TensorRef& view() const { return view_; }
  operator const TensorRef&() const { return view_; }  // NOLINT(google-explicit-constructor)
  const DeviceBuffer& buffer() const { return buffer_; }

  // Waits for the device's work.
  absl::StatusOr<HostTensor> download() const;

 private:
  friend DeviceContext;
  DeviceTensor(DeviceBuffer buffer, DType type, Extents shape)
      : buffer_(std::move(buffer)), view_{buffer_.data(), type, std::move(shape)} {}

  DeviceBuffer buffer_;
  TensorRef view_;
};

// A point in a stream's work.
class Event {
 public:
  // Waits for this event. On the simulator the time is the host's, and says nothing of a GPU's.
  absl::StatusOr<double> seconds_since(const Event& start) const;

 private:
  friend Stream;
  Event(DeviceContext device, detail::Handle handle)
      : device_(std::move(device)), handle_(std::move(handle)) {}

  DeviceContext device_;
  detail::Handle handle_;
};

// Work that was captured once, to be launched many times. The memory that it uses must outlive it.
class Graph {
 private:
  friend Stream;
  Graph(DeviceContext device, detail::Handle handle)
      : device_(std::move(device)), handle_(std::move(handle)) {}

  DeviceContext device_;
  detail::Handle handle_;
};

// Work runs in the order in which it is given. A GPU runs it later, and reports a kernel's fault at
// a later call; the simulator runs it at once, and returns its `Report` from the launch.
class Stream {
 public:
  const DeviceContext& device() const { return device_; }
  // The `CUstream` on a GPU.
  void* native() const { return handle_.get(); }

  absl::Status synchronize() const;
  absl::Status fill(void* device, u8 value, size_t bytes) const;
  absl::Status copy(void* to, const void* from, size_t bytes) const;
  // These wait for this stream's work alone, so they break no other stream's capture.
  absl::Status write(void* device, std::span<const u8> host) const;
  absl::Status read(std::span<u8> host, const void* device) const;
  absl::StatusOr<Event> record() const;
  absl::Status wait(const Event& event) const;

  // Records, and does not run, what `work` gives to this stream, which must not be the default one.
  absl::StatusOr<Graph> capture(absl::FunctionRef<absl::Status()> work) const;
  absl::Status launch(const Graph& graph) const;
  // Also true of a capture that other code began.
  absl::StatusOr<bool> is_capturing() const;

 private:
  friend DeviceContext;
  friend struct detail::DeviceAccess;
  Stream(DeviceContext device, detail::Handle handle)
      : device_(std::move(device)), handle_(std::move(handle)) {}

  DeviceContext device_;
  detail::Handle handle_;
};

namespace detail {

// For an op that has kernels for one architecture only. `arch` is as in `DeviceInfo`.
absl::Status require_arch(const DeviceContext& device, const std::string& op,
                          const std::string& arch);

struct DeviceAccess {
  static DeviceContext on(std::shared_ptr<Backend> backend);
  static Backend& backend(const DeviceContext& device);
  // For the host's own reads and writes. It waits for no other stream, and is never captured.
  static Stream side_stream(const DeviceContext& device);
  // The kernel that this device has under `key`, loaded from `build` the first time.
  static absl::StatusOr<std::shared_ptr<const LoadedKernel>> kernel(
      const DeviceContext& device, const std::string& key,
      absl::FunctionRef<absl::StatusOr<KernelImage>()> build);
};

}  // namespace detail
}  // namespace tilepipe
