// A Hopper GPU, through the driver and its primary context.
#include <array>
#include <cstring>
#include <mutex>

#include <absl/functional/function_ref.h>

#include <tilepipe/runtime/device/architecture.h>
#include <tilepipe/runtime/device/backend.h>
#include <tilepipe/runtime/device/cuda_driver.h>
#include <tilepipe/runtime/device/probe_reader.h>
#include <tilepipe/runtime/device/status.h>

// Calls the driver, and gives its result as a status.
#define CU(function, ...) cu_.status_of(cu_.function(__VA_ARGS__), #function)

namespace tilepipe::detail {
namespace {

using isa::detail::KernelFacts;
using isa::detail::ProbeBoard;
using isa::detail::ProbeTrace;

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
void* pointer_to(CUdeviceptr address) { return bit_cast<void*>(address); }

CUtensorMapDataType map_type(const TensorMapSpec& spec) {
  if (spec.spread_nibbles) return CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
  const bool flush = spec.flush_subnormals;
  switch (spec.dtype) {
    case DType::kF64: return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
    case DType::kF32:
      return flush ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case DType::kTf32:
      return flush ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    case DType::kF16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::kBf16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DType::kI32: return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case DType::kU32: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case DType::kI64: return CU_TENSOR_MAP_DATA_TYPE_INT64;
    case DType::kU64: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    default:
      return size_of(spec.dtype) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                      : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  }
}

// Holds its own attributes, so it must stay where it is.
struct LaunchConfig {
  LaunchConfig(const KernelFacts& facts, Grid grid, void* stream, bool may_overlap) {
    config.gridDimX = static_cast<unsigned>(grid.x);
    config.gridDimY = static_cast<unsigned>(grid.y);
    config.gridDimZ = static_cast<unsigned>(grid.z);
    config.blockDimX = static_cast<unsigned>(facts.shape.threads);
    config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = static_cast<unsigned>(facts.smem_bytes);
    config.hStream = static_cast<CUstream>(stream);
    config.attrs = attributes.data();
    if (facts.shape.cluster > 1) {
      CUlaunchAttribute& cluster = attributes[config.numAttrs++];
      cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      cluster.value.clusterDim = {static_cast<unsigned>(facts.shape.cluster), 1, 1};
    }
    if (may_overlap && facts.shape.overlaps_previous) {
      CUlaunchAttribute& overlap = attributes[config.numAttrs++];
      overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      overlap.value.programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{};
};

class GpuBackend final : public Backend, public std::enable_shared_from_this<GpuBackend> {
 public:
  GpuBackend(const Driver& driver, const DeviceOptions& options) : cu_(driver), options_(options) {}
  ~GpuBackend() override {
    board_.reset();
    trace_.reset();
    if (context_ != nullptr) cu_.cuDevicePrimaryCtxRelease(device_);
  }

  absl::Status open() {
    int version = 0;
    TILEPIPE_RETURN_IF_ERROR(CU(cuDriverGetVersion, &version));
    // A driver loads the machine code of its own major version, and of earlier ones.
    if (version / 1000 < CUDA_VERSION / 1000) {
      return absl::NotFoundError(absl::StrFormat(
          "the NVIDIA driver is for CUDA %d.%d, and tilepipe was built with CUDA %d; update the "
          "driver, or build with an older Toolkit",
          version / 1000, version % 1000 / 10, CUDA_VERSION / 1000));
    }
    int count = 0;
    TILEPIPE_RETURN_IF_ERROR(CU(cuDeviceGetCount, &count));
    if (options_.ordinal < 0 || options_.ordinal >= count) {
      return absl::NotFoundError(
          absl::StrFormat("there is no GPU %d; the machine has %d", options_.ordinal, count));
    }
    TILEPIPE_RETURN_IF_ERROR(CU(cuDeviceGet, &device_, options_.ordinal));
    std::array<char, 256> name{};
    TILEPIPE_RETURN_IF_ERROR(CU(cuDeviceGetName, name.data(), name.size() - 1, device_));
    TILEPIPE_ASSIGN_OR_RETURN(const int major,
                              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
    TILEPIPE_ASSIGN_OR_RETURN(const int minor,
                              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    const auto* found = std::ranges::find(kArchitectures, major, &Architecture::major);
    if (found == kArchitectures.end() || minor != 0) {
      return absl::NotFoundError(
          absl::StrFormat("GPU %d is %s (sm_%d%d), and tilepipe needs sm_90, sm_100 or sm_120",
                          options_.ordinal, name.data(), major, minor));
    }
    architecture_ = *found;
    info_ = {.name = name.data(),
             .arch = found->target,
             .probed = options_.debug || options_.trace,
             .smem_bytes = found->smem_bytes};
    TILEPIPE_ASSIGN_OR_RETURN(info_.sms, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
    TILEPIPE_ASSIGN_OR_RETURN(clock_khz_, attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE));
    TILEPIPE_RETURN_IF_ERROR(CU(cuDevicePrimaryCtxRetain, &context_, device_));
    return info_.probed ? open_probe() : absl::OkStatus();
  }

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<void*> allocate(size_t bytes) override {
    const Current current(*this);
    CUdeviceptr address = 0;
    TILEPIPE_RETURN_IF_ERROR(
        in_context(absl::StrFormat("allocating %d bytes", bytes), CU(cuMemAlloc, &address, bytes)));
    return pointer_to(address);
  }
  void free(void* pointer) override {
    const Current current(*this);
    cu_.cuMemFree(address_of(pointer));
  }
  absl::Status write(void* device, const void* host, size_t bytes) override {
    const Current current(*this);
    TILEPIPE_RETURN_IF_ERROR(wait_for_all());
    TILEPIPE_RETURN_IF_ERROR(CU(cuMemcpyHtoD, address_of(device), host, bytes));
    // From pageable memory the call returns once the bytes are staged, not once they have arrived.
    return wait_for_all();
  }
  absl::Status read(void* host, const void* device, size_t bytes) override {
    const Current current(*this);
    TILEPIPE_RETURN_IF_ERROR(wait_for_all());
    return CU(cuMemcpyDtoH, host, address_of(device), bytes);
  }

  absl::StatusOr<TensorMap> encode(const TensorMapSpec& spec) override {
    const Current current(*this);
    std::array<cuuint64_t, TensorMapSpec::kMaxRank> dims{};
    std::array<cuuint64_t, TensorMapSpec::kMaxRank> strides{};
    std::array<cuuint32_t, TensorMapSpec::kMaxRank> box{};
    std::array<cuuint32_t, TensorMapSpec::kMaxRank> steps{};
    for (size_t i = 0; i < static_cast<size_t>(spec.rank); ++i) {
      dims[i] = static_cast<cuuint64_t>(spec.dims[i]);
      if (i > 0) strides[i - 1] = static_cast<cuuint64_t>(spec.stride_bytes[i - 1]);
      box[i] = static_cast<cuuint32_t>(spec.box[i]);
      steps[i] = static_cast<cuuint32_t>(spec.element_strides[i]);
    }
    static_assert(CU_TENSOR_MAP_SWIZZLE_128B == 3 && CU_TENSOR_MAP_INTERLEAVE_32B == 2);
    CUtensorMap map;
    TILEPIPE_RETURN_IF_ERROR(
        CU(cuTensorMapEncodeTiled, &map, map_type(spec), static_cast<cuuint32_t>(spec.rank),
           pointer_to(address_of(spec.address)), dims.data(), strides.data(), box.data(),
           steps.data(), static_cast<CUtensorMapInterleave>(spec.interleave_bytes / 16),
           static_cast<CUtensorMapSwizzle>(floor_log2(static_cast<u64>(spec.swizzle_bytes / 16))),
           CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
           spec.fill_nan ? CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
                         : CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    return bit_cast<TensorMap>(map);
  }

  absl::StatusOr<Handle> create_stream() override {
    const Current current(*this);
    CUstream stream = nullptr;
    TILEPIPE_RETURN_IF_ERROR(CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    return own(stream, cu_.cuStreamDestroy);
  }
  absl::Status synchronize(void* stream) override {
    const Current current(*this);
    return CU(cuStreamSynchronize, static_cast<CUstream>(stream));
  }
  absl::Status fill(void* stream, void* device, u8 value, size_t bytes) override {
    const Current current(*this);
    return CU(cuMemsetD8Async, address_of(device), value, bytes, static_cast<CUstream>(stream));
  }
  absl::Status copy(void* stream, void* to, const void* from, size_t bytes) override {
    const Current current(*this);
    return CU(cuMemcpyDtoDAsync, address_of(to), address_of(from), bytes,
              static_cast<CUstream>(stream));
  }
  absl::StatusOr<Handle> record_event(void* stream) override {
    const Current current(*this);
    CUevent event = nullptr;
    TILEPIPE_RETURN_IF_ERROR(CU(cuEventCreate, &event, CU_EVENT_DEFAULT));
    Handle handle = own(event, cu_.cuEventDestroy);
    TILEPIPE_RETURN_IF_ERROR(CU(cuEventRecord, event, static_cast<CUstream>(stream)));
    return handle;
  }
  absl::Status wait_event(void* stream, void* event) override {
    const Current current(*this);
    return CU(cuStreamWaitEvent, static_cast<CUstream>(stream), static_cast<CUevent>(event), 0);
  }
  absl::StatusOr<double> seconds_between(void* start, void* stop) override {
    const Current current(*this);
    float milliseconds = 0;
    TILEPIPE_RETURN_IF_ERROR(CU(cuEventSynchronize, static_cast<CUevent>(start)));
    TILEPIPE_RETURN_IF_ERROR(CU(cuEventSynchronize, static_cast<CUevent>(stop)));
    TILEPIPE_RETURN_IF_ERROR(CU(cuEventElapsedTime, &milliseconds, static_cast<CUevent>(start),
                                static_cast<CUevent>(stop)));
    return milliseconds / 1e3;
  }

  absl::Status begin_capture(void* stream) override {
    const Current current(*this);
    return CU(cuStreamBeginCapture, static_cast<CUstream>(stream), CU_STREAM_CAPTURE_MODE_RELAXED);
  }
  absl::StatusOr<Handle> end_capture(void* stream) override {
    const Current current(*this);
    CUgraph graph = nullptr;
    TILEPIPE_RETURN_IF_ERROR(CU(cuStreamEndCapture, static_cast<CUstream>(stream), &graph));
    const Handle description = own(graph, cu_.cuGraphDestroy);
    CUgraphExec executable = nullptr;
    TILEPIPE_RETURN_IF_ERROR(CU(cuGraphInstantiateWithFlags, &executable, graph, 0));
    return own(executable, cu_.cuGraphExecDestroy);
  }
  absl::StatusOr<bool> is_capturing(void* stream) override {
    const Current current(*this);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    TILEPIPE_RETURN_IF_ERROR(CU(cuStreamIsCapturing, static_cast<CUstream>(stream), &capture));
    return capture != CU_STREAM_CAPTURE_STATUS_NONE;
  }
  absl::Status replay(void* stream, void* graph) override {
    const Current current(*this);
    return CU(cuGraphLaunch, static_cast<CUgraphExec>(graph), static_cast<CUstream>(stream));
  }

  absl::StatusOr<LoadedKernel> load(const KernelImage& image) override {
    const Current current(*this);
    CUmodule module = nullptr;
    TILEPIPE_RETURN_IF_ERROR(
        in_context("loading " + image.name, CU(cuModuleLoadData, &module, image.cubin.data())));
    const Handle owner = own(module, cu_.cuModuleUnload);
    CUfunction function = nullptr;
    TILEPIPE_RETURN_IF_ERROR(CU(cuModuleGetFunction, &function, module, "tilepipe_kernel"));
    LoadedKernel kernel{image.name, {}, 0, Handle(owner, function)};
    TILEPIPE_ASSIGN_OR_RETURN(const CUdeviceptr facts, variable(module, "tilepipe_facts"));
    TILEPIPE_RETURN_IF_ERROR(CU(cuMemcpyDtoH, &kernel.facts, facts, sizeof kernel.facts));
    TILEPIPE_RETURN_IF_ERROR(validate(image.name, kernel.facts, architecture_));
    TILEPIPE_RETURN_IF_ERROR(CU(cuFuncSetAttribute, function,
                                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                kernel.facts.smem_bytes));
    TILEPIPE_ASSIGN_OR_RETURN(kernel.resident_blocks, resident_blocks(function, kernel.facts));
    if (kernel.resident_blocks == 0)
      return bad_argument("not one cluster of %s fits %s", image.name, info_.name);
    if (info_.probed) {
      TILEPIPE_ASSIGN_OR_RETURN(const CUdeviceptr probe, variable(module, "tilepipe_probe"));
      TILEPIPE_RETURN_IF_ERROR(write(pointer_to(probe), &probe_, sizeof probe_));
    }
    return kernel;
  }

  absl::Status launch(void* stream, const LoadedKernel& kernel, Grid grid,
                      std::span<const u8> params) override {
    const Current current(*this);
    const LaunchConfig launch(kernel.facts, grid, stream, !info_.probed);
    const auto start = [&] {
      void* argument = const_cast<u8*>(params.data());
      return CU(cuLaunchKernelEx, &launch.config, static_cast<CUfunction>(kernel.code.get()),
                &argument, nullptr);
    };
    return info_.probed ? launch_probed(stream, kernel.name, start) : start();
  }

  std::vector<Timeline> take_timelines() override {
    const std::lock_guard lock(probe_mutex_);
    return std::exchange(timelines_, {});
  }

 private:
  // Makes this GPU current. A thread that had another context gets it back; one that had none keeps
  // this one, as it would under the CUDA runtime.
  class Current {
   public:
    explicit Current(const GpuBackend& gpu) : gpu_(gpu) {
      gpu.cu_.cuCtxGetCurrent(&before_);
      if (before_ != gpu.context_) gpu.cu_.cuCtxSetCurrent(gpu.context_);
    }
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current() {
      if (before_ != nullptr && before_ != gpu_.context_) gpu_.cu_.cuCtxSetCurrent(before_);
    }

   private:
    const GpuBackend& gpu_;
    CUcontext before_ = nullptr;
  };

  // The handle keeps the context alive, whichever of a stream's or a kernel's members goes first.
  template <class T> Handle own(T* object, CUresult (*destroy)(T*)) {
    return Handle(object, [self = shared_from_this(), destroy](T* owned) {
      const Current current(*self);
      destroy(owned);
    });
  }

  absl::Status wait_for_all() { return cu_.status_of(cu_.cuCtxSynchronize(), "cuCtxSynchronize"); }

  absl::StatusOr<int> attribute(CUdevice_attribute which) {
    int value = 0;
    TILEPIPE_RETURN_IF_ERROR(CU(cuDeviceGetAttribute, &value, which, device_));
    return value;
  }

  absl::StatusOr<CUdeviceptr> variable(CUmodule module, const char* name) {
    CUdeviceptr address = 0;
    TILEPIPE_RETURN_IF_ERROR(CU(cuModuleGetGlobal, &address, nullptr, module, name));
    return address;
  }

  absl::StatusOr<int> resident_blocks(CUfunction function, const KernelFacts& facts) {
    int count = 0;
    if (facts.shape.cluster == 1) {
      TILEPIPE_RETURN_IF_ERROR(CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, function,
                                  facts.shape.threads, static_cast<size_t>(facts.smem_bytes)));
      return count * info_.sms;
    }
    const LaunchConfig query(facts, {facts.shape.cluster}, nullptr, false);
    TILEPIPE_RETURN_IF_ERROR(CU(cuOccupancyMaxActiveClusters, &count, function, &query.config));
    return count * facts.shape.cluster;
  }

  absl::Status open_probe() {
    const Current current(*this);
    void* board = nullptr;
    TILEPIPE_RETURN_IF_ERROR(
        CU(cuMemHostAlloc, &board, sizeof(ProbeBoard), CU_MEMHOSTALLOC_DEVICEMAP));
    board_ = Handle(board, [this](void* pointer) {
      const Current freeing(*this);
      cu_.cuMemFreeHost(pointer);
    });
    CUdeviceptr mapped = 0;
    TILEPIPE_RETURN_IF_ERROR(CU(cuMemHostGetDevicePointer, &mapped, board, 0));
    if (options_.trace) {
      TILEPIPE_ASSIGN_OR_RETURN(void* const trace, allocate(sizeof(ProbeTrace)));
      trace_ = Handle(trace, [this](void* pointer) { free(pointer); });
    }
    probe_ = {static_cast<ProbeBoard*>(pointer_to(mapped)), static_cast<ProbeTrace*>(trace_.get()),
              static_cast<u64>(options_.wait_limit_seconds * 1e9)};
    return absl::OkStatus();
  }

  // One at a time, since all launches share the board.
  absl::Status launch_probed(void* stream, const std::string& name,
                             absl::FunctionRef<absl::Status()> start) {
    const std::lock_guard lock(probe_mutex_);
    TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, is_capturing(stream));
    if (capturing) {
      return absl::FailedPreconditionError(
          "a device in debug or trace mode waits for each launch, so it cannot be captured");
    }
    const auto& board = *static_cast<ProbeBoard*>(std::memset(board_.get(), 0, sizeof(ProbeBoard)));
    if (trace_ != nullptr)
      TILEPIPE_RETURN_IF_ERROR(fill(stream, trace_.get(), 0, sizeof(ProbeTrace)));
    TILEPIPE_RETURN_IF_ERROR(start());
    if (absl::Status ended = synchronize(stream); !ended.ok()) {
      std::optional<Report> hang = read_hang(board);
      if (!hang) return ended;
      hang->kernel = name;
      return hang->to_status();
    }
    if (trace_ == nullptr) return absl::OkStatus();
    const auto trace = std::make_unique<ProbeTrace>();
    TILEPIPE_RETURN_IF_ERROR(read(trace.get(), trace_.get(), sizeof(ProbeTrace)));
    Timeline& timeline = timelines_.emplace_back(read_timeline(board, *trace));
    timeline.kernel = name;
    timeline.cycles_per_us = clock_khz_ / 1e3;
    return absl::OkStatus();
  }

  const Driver& cu_;
  DeviceOptions options_;
  Architecture architecture_;
  DeviceInfo info_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  int clock_khz_ = 0;

  std::mutex probe_mutex_;
  isa::detail::Probe probe_{};
  Handle board_;
  Handle trace_;
  std::vector<Timeline> timelines_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Backend>> open_gpu(const DeviceOptions& options) {
  if (!(options.wait_limit_seconds > 0 && options.wait_limit_seconds <= 3600)) {
    return bad_argument("wait_limit_seconds is %g; it must be above 0 and at most 3600",
                        options.wait_limit_seconds);
  }
  TILEPIPE_ASSIGN_OR_RETURN(const Driver* driver, Driver::get());
  auto backend = std::make_shared<GpuBackend>(*driver, options);
  TILEPIPE_RETURN_IF_ERROR(backend->open());
  return std::shared_ptr<Backend>(std::move(backend));
}

}  // namespace tilepipe::detail
