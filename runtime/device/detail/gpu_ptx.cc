// Loading and launching PTX that is no tilepipe kernel.
#include <tilepipe/runtime/device/detail/gpu_backend.h>
#include <tilepipe/runtime/device/status.h>

namespace tilepipe::detail {
namespace {

// These are faults of the library for its own kernels, and here the caller's.
absl::Status blame_caller(const Driver& driver, CUresult result, const char* function) {
  absl::Status status = driver.status_of(result, function);
  switch (result) {
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_NOT_FOUND:
    case CUDA_ERROR_INVALID_CLUSTER_SIZE:
    case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES:
    case CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
      return absl::InvalidArgumentError(status.message());
    case CUDA_ERROR_NOT_SUPPORTED:
      return absl::IsInternal(status) ? absl::UnimplementedError(status.message()) : status;
    default: return status;
  }
}

std::vector<CUlaunchAttribute> attributes_of(const PtxLaunch& shape) {
  std::vector<CUlaunchAttribute> attributes;
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes.emplace_back().id = id;
    return attributes.back().value;
  };
  if (const auto [x, y, z] = shape.cluster; shape.cluster != Dim3{}) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {
        static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)};
  }
  if (shape.overlaps_previous)
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  if (shape.cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  return attributes;
}

}  // namespace

#define TILEPIPE_CU_FOR_CALLER(function, ...) \
  blame_caller(cu_, cu_.function(__VA_ARGS__), #function)

absl::StatusOr<std::shared_ptr<LoadedPtx>> GpuBackend::load_ptx(const std::string& text,
                                                                const std::string& entry) {
  if (cu_.cuFuncGetParamInfo == nullptr) {
    return absl::FailedPreconditionError(
        "the driver cannot tell a kernel's params; PTX text needs one for CUDA 12.4 or later");
  }
  const BesideCaptures scope(*this);
  CUmodule module = nullptr;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU_FOR_CALLER(cuModuleLoadData, &module, text.c_str()));
  const Handle owner = own(module, cu_.cuModuleUnload);
  CUfunction function = nullptr;
  TILEPIPE_RETURN_IF_ERROR(
      TILEPIPE_CU_FOR_CALLER(cuModuleGetFunction, &function, module, entry.c_str()));
  auto kernel = std::make_shared<LoadedPtx>();
  kernel->code = Handle(owner, function);
  // The driver gives no count, and refuses the index after the last.
  for (size_t offset = 0, bytes = 0;; kernel->param_bytes.push_back(bytes)) {
    const absl::Status found =
        TILEPIPE_CU(cuFuncGetParamInfo, function, kernel->param_bytes.size(), &offset, &bytes);
    if (absl::IsInvalidArgument(found)) return kernel;
    TILEPIPE_RETURN_IF_ERROR(found);
  }
}

absl::Status GpuBackend::launch_ptx(void* stream, LoadedPtx& kernel, const PtxLaunch& shape,
                                    void** arguments) {
  const Current current(*this);
  auto* const function = static_cast<CUfunction>(kernel.code.get());
  if (const std::lock_guard lock(kernel.mutex); shape.shared_bytes > kernel.allowed_shared_bytes) {
    TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuFuncSetAttribute, function,
                                         CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                         static_cast<int>(shape.shared_bytes)));
    kernel.allowed_shared_bytes = shape.shared_bytes;
  }
  std::vector<CUlaunchAttribute> attributes = attributes_of(shape);
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(shape.grid.x),
                              .gridDimY = static_cast<unsigned>(shape.grid.y),
                              .gridDimZ = static_cast<unsigned>(shape.grid.z),
                              .blockDimX = static_cast<unsigned>(shape.block.x),
                              .blockDimY = static_cast<unsigned>(shape.block.y),
                              .blockDimZ = static_cast<unsigned>(shape.block.z),
                              .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = attributes.data(),
                              .numAttrs = static_cast<unsigned>(attributes.size())};
  return TILEPIPE_CU_FOR_CALLER(cuLaunchKernelEx, &config, function, arguments, nullptr);
}

#undef TILEPIPE_CU_FOR_CALLER

}  // namespace tilepipe::detail
