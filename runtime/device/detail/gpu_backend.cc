// The device, its context and its memory.
#include <array>

#include <tilepipe/runtime/device/detail/gpu_backend.h>
#include <tilepipe/runtime/device/status.h>

namespace tilepipe::detail {
namespace {

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUtensorMapDataType map_type(const TensorMapSpec& spec) {
  if (spec.packed_nibbles) return CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B;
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

}  // namespace

GpuBackend::Current::Current(const GpuBackend& gpu) : gpu_(gpu) {
  gpu.cu_.cuCtxGetCurrent(&before_);
  if (before_ != gpu.context_) gpu.cu_.cuCtxSetCurrent(gpu.context_);
}

GpuBackend::Current::~Current() {
  if (before_ != nullptr && before_ != gpu_.context_) gpu_.cu_.cuCtxSetCurrent(before_);
}

GpuBackend::~GpuBackend() {
  if (context_ == nullptr) return;
  {
    const BesideCaptures scope(*this);
    board_.reset();
    trace_.reset();
    if (side_stream_ != nullptr) cu_.cuStreamDestroy(side_stream_);
  }
  cu_.cuDevicePrimaryCtxRelease(device_);
}

absl::Status GpuBackend::open() {
  TILEPIPE_RETURN_IF_ERROR(identify());
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuDevicePrimaryCtxRetain, &context_, device_));
  const BesideCaptures scope(*this);
  TILEPIPE_RETURN_IF_ERROR(open_streams());
  return info_.probed ? open_probe() : absl::OkStatus();
}

absl::Status GpuBackend::identify() {
  int version = 0;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuDriverGetVersion, &version));
  // A driver loads the machine code of its own major version, and of earlier ones.
  if (version / 1000 < CUDA_VERSION / 1000) {
    return absl::NotFoundError(absl::StrFormat(
        "the NVIDIA driver is for CUDA %d.%d, and tilepipe was built with CUDA %d; update the "
        "driver, or build with an older Toolkit",
        version / 1000, version % 1000 / 10, CUDA_VERSION / 1000));
  }
  int count = 0;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuDeviceGetCount, &count));
  if (options_.ordinal < 0 || options_.ordinal >= count) {
    return absl::NotFoundError(
        absl::StrFormat("there is no GPU %d; the machine has %d", options_.ordinal, count));
  }
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuDeviceGet, &device_, options_.ordinal));
  std::array<char, 256> name{};
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuDeviceGetName, name.data(), name.size() - 1, device_));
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
  info_.name = name.data();
  info_.arch = found->target;
  info_.probed = options_.debug || options_.trace;
  info_.smem_bytes = found->smem_bytes;
  TILEPIPE_ASSIGN_OR_RETURN(info_.sms, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
  TILEPIPE_ASSIGN_OR_RETURN(clock_khz_, attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE));
  return absl::OkStatus();
}

absl::StatusOr<int> GpuBackend::attribute(CUdevice_attribute which) {
  int value = 0;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuDeviceGetAttribute, &value, which, device_));
  return value;
}

absl::StatusOr<void*> GpuBackend::allocate(size_t bytes) {
  const BesideCaptures scope(*this);
  CUdeviceptr address = 0;
  TILEPIPE_RETURN_IF_ERROR(in_context(absl::StrFormat("allocating %d bytes", bytes),
                                      TILEPIPE_CU(cuMemAlloc, &address, bytes)));
  return bit_cast<void*>(address);
}

void GpuBackend::free(void* pointer) {
  const BesideCaptures scope(*this);
  cu_.cuMemFree(address_of(pointer));
}

absl::Status GpuBackend::write(void* stream, void* device, const void* host, size_t bytes) {
  const BesideCaptures scope(*this);
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuMemcpyHtoDAsync, address_of(device), host, bytes,
                                       static_cast<CUstream>(stream)));
  return synchronize(stream);
}

absl::Status GpuBackend::read(void* stream, void* host, const void* device, size_t bytes) {
  const BesideCaptures scope(*this);
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuMemcpyDtoHAsync, host, address_of(device), bytes,
                                       static_cast<CUstream>(stream)));
  return synchronize(stream);
}

absl::Status GpuBackend::fill(void* stream, void* device, u8 value, size_t bytes) {
  const Current current(*this);
  return TILEPIPE_CU(cuMemsetD8Async, address_of(device), value, bytes,
                     static_cast<CUstream>(stream));
}

absl::Status GpuBackend::copy(void* stream, void* to, const void* from, size_t bytes) {
  const Current current(*this);
  return TILEPIPE_CU(cuMemcpyDtoDAsync, address_of(to), address_of(from), bytes,
                     static_cast<CUstream>(stream));
}

absl::StatusOr<TensorMap> GpuBackend::encode(const TensorMapSpec& spec) {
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
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(
      cuTensorMapEncodeTiled, &map, map_type(spec), static_cast<cuuint32_t>(spec.rank),
      const_cast<void*>(spec.address), dims.data(), strides.data(), box.data(), steps.data(),
      static_cast<CUtensorMapInterleave>(spec.interleave_bytes / 16),
      static_cast<CUtensorMapSwizzle>(floor_log2(static_cast<u64>(spec.swizzle_bytes / 16))),
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      spec.fill_nan ? CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
                    : CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  auto encoded = bit_cast<TensorMap>(map);
  if (architecture_.marks_large_tensors && span_bytes(spec) < kLargeTensorBytes)
    encoded.words[1] &= ~kLargeTensorBit;
  return encoded;
}

absl::StatusOr<std::shared_ptr<Backend>> open_gpu(const DeviceOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const Driver* driver, Driver::get());
  auto backend = std::make_shared<GpuBackend>(*driver, options);
  TILEPIPE_RETURN_IF_ERROR(backend->open());
  return std::shared_ptr<Backend>(std::move(backend));
}

}  // namespace tilepipe::detail
