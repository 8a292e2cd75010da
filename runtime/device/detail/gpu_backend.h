// A GPU, through a driver and its primary context.
#pragma once

#include <memory>
#include <mutex>

#include <absl/functional/function_ref.h>

#include <tilepipe/runtime/device/detail/architecture.h>
#include <tilepipe/runtime/device/detail/backend.h>
#include <tilepipe/runtime/device/detail/cuda_driver.h>
#include <tilepipe/runtime/isa/probe_data.h>

namespace tilepipe::detail {

class GpuBackend : public Backend, public std::enable_shared_from_this<GpuBackend> {
 public:
  // `info` has what the driver does not tell.
  GpuBackend(const Driver& driver, DeviceOptions options, DeviceInfo info = {})
      : cu_(driver), options_(std::move(options)), info_(std::move(info)) {}
  ~GpuBackend() override;
  // Once, and when a shared pointer owns this.
  absl::Status open();

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<void*> allocate(size_t bytes) override;
  void free(void* pointer) override;
  absl::Status write(void* stream, void* device, const void* host, size_t bytes) override;
  absl::Status read(void* stream, void* host, const void* device, size_t bytes) override;
  absl::StatusOr<TensorMap> encode(const TensorMapSpec& spec) override;

  absl::StatusOr<Handle> create_stream() override;
  absl::StatusOr<Handle> borrow_stream(void* native) override;
  void* side_stream() override { return side_stream_; }
  absl::Status synchronize(void* stream) override;
  absl::Status synchronize_all() override;
  absl::Status fill(void* stream, void* device, u8 value, size_t bytes) override;
  absl::Status copy(void* stream, void* to, const void* from, size_t bytes) override;
  absl::StatusOr<Handle> record_event(void* stream) override;
  absl::Status wait_event(void* stream, void* event) override;
  absl::StatusOr<double> seconds_between(void* start, void* stop) override;
  absl::Status begin_capture(void* stream) override;
  absl::StatusOr<Handle> end_capture(void* stream) override;
  absl::StatusOr<bool> is_capturing(void* stream) override;
  absl::Status replay(void* stream, void* graph) override;

  absl::StatusOr<LoadedKernel> load(const KernelImage& image) override;
  absl::Status launch(void* stream, const LoadedKernel& kernel, Grid grid,
                      std::span<const u8> params) override;
  absl::StatusOr<std::shared_ptr<LoadedPtx>> load_ptx(const std::string& text,
                                                      const std::string& entry) override;
  absl::Status launch_ptx(void* stream, LoadedPtx& kernel, const PtxLaunch& shape,
                          void** arguments) override;
  std::vector<Timeline> take_timelines() override;

 protected:
  // Makes this GPU current. A thread that had another context gets it back; one that had none keeps
  // this one, as it would under the CUDA runtime.
  class Current {
   public:
    explicit Current(const GpuBackend& gpu);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    const GpuBackend& gpu_;
    CUcontext before_ = nullptr;
  };

 private:
  // The same, for calls that no capture records, such as an allocation. Outside the relaxed mode
  // each would break every capture that is under way in the default mode, on any thread.
  class BesideCaptures {
   public:
    explicit BesideCaptures(const GpuBackend& gpu) : current_(gpu), cu_(gpu.cu_) { exchange(); }
    BesideCaptures(const BesideCaptures&) = delete;
    BesideCaptures& operator=(const BesideCaptures&) = delete;
    ~BesideCaptures() { exchange(); }

   private:
    void exchange() { cu_.cuThreadExchangeStreamCaptureMode(&mode_); }

    Current current_;
    const Driver& cu_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };
  struct Streams;

  // The handle keeps the context alive, whichever of a stream's or a kernel's members goes first.
  template <class T> Handle own(T* object, CUresult (*destroy)(T*)) {
    return Handle(object, [self = shared_from_this(), destroy](T* owned) {
      const BesideCaptures scope(*self);
      destroy(owned);
    });
  }

  // gpu_backend.cc
  absl::Status identify();
  absl::StatusOr<int> attribute(CUdevice_attribute which);

  // gpu_streams.cc
  absl::Status open_streams();
  // For as long as the handle lives. A borrowed stream has no `owner`.
  Handle remember(void* stream, Handle owner);

  // gpu_kernels.cc
  absl::StatusOr<void*> variable(CUmodule module, const char* name);
  absl::Status check_layout(CUfunction function, const KernelImage& image,
                            const isa::detail::KernelFacts& facts);
  absl::StatusOr<int> resident_blocks(CUfunction function, const isa::detail::KernelFacts& facts);
  absl::Status open_probe();
  absl::Status launch_probed(void* stream, const std::string& name,
                             absl::FunctionRef<absl::Status()> start);

  const Driver& cu_;
  DeviceOptions options_;
  DeviceInfo info_;
  Architecture architecture_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  int clock_khz_ = 0;
  CUstream side_stream_ = nullptr;
  std::shared_ptr<Streams> streams_;

  std::mutex probe_mutex_;
  isa::detail::Probe probe_{};
  Handle board_;
  Handle trace_;
  std::vector<Timeline> timelines_;
};

// In a member: calls the driver, and gives its result as a status.
#define TILEPIPE_CU(function, ...) cu_.status_of(cu_.function(__VA_ARGS__), #function)

}  // namespace tilepipe::detail
