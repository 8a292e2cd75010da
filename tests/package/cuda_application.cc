// An application that owns its CUDA memory and stream, and passes them straight to tilepipe.
// It exits with 77 where there is no supported GPU.
#include <cuda_runtime_api.h>
#include <memory>

#include <tilepipe/ops/gemm/gemm.h>

#include "outcome.h"

using namespace tilepipe;

namespace {

constexpr int kNoGpu = 77;

using CudaMemory = std::unique_ptr<void, decltype(&cudaFree)>;
using CudaStream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

absl::Status status_of(cudaError_t error) {
  return error == cudaSuccess ? absl::OkStatus() : absl::InternalError(cudaGetErrorString(error));
}

absl::StatusOr<CudaMemory> copy_to_gpu(const HostTensor& tensor, cudaStream_t stream) {
  const std::span<const u8> bytes = tensor.bytes();
  void* pointer = nullptr;
  TILEPIPE_RETURN_IF_ERROR(status_of(cudaMalloc(&pointer, bytes.size())));
  CudaMemory memory(pointer, cudaFree);
  TILEPIPE_RETURN_IF_ERROR(status_of(
      cudaMemcpyAsync(pointer, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream)));
  return memory;
}

absl::Status run(const DeviceContext& device) {
  constexpr i64 kM = 200, kN = 256, kK = 512;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor a, HostTensor::normal(DType::kBf16, {kM, kK}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor b, HostTensor::normal(DType::kBf16, {kN, kK}, 2));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor d, HostTensor::zeros(DType::kBf16, {kM, kN}));

  // Non-blocking, so that work which strayed to the default stream would not be waited for.
  cudaStream_t native = nullptr;
  TILEPIPE_RETURN_IF_ERROR(status_of(cudaStreamCreateWithFlags(&native, cudaStreamNonBlocking)));
  const CudaStream owner(native, cudaStreamDestroy);
  TILEPIPE_ASSIGN_OR_RETURN(const CudaMemory gpu_a, copy_to_gpu(a, native));
  TILEPIPE_ASSIGN_OR_RETURN(const CudaMemory gpu_b, copy_to_gpu(b, native));
  TILEPIPE_ASSIGN_OR_RETURN(const CudaMemory gpu_d, copy_to_gpu(d, native));

  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.borrow_stream(native));
  TILEPIPE_RETURN_IF_ERROR(gemm(TensorRef{gpu_a.get(), DType::kBf16, {kM, kK}},
                                TensorRef{gpu_b.get(), DType::kBf16, {kN, kK}},
                                TensorRef{gpu_d.get(), DType::kBf16, {kM, kN}}, stream));

  TILEPIPE_RETURN_IF_ERROR(status_of(cudaMemcpyAsync(
      d.bytes().data(), gpu_d.get(), d.bytes().size(), cudaMemcpyDeviceToHost, native)));
  TILEPIPE_RETURN_IF_ERROR(status_of(cudaStreamSynchronize(native)));
  return judge(check_gemm(a, b, d, DType::kBf16));
}

}  // namespace

int main() {
  const absl::StatusOr<DeviceContext> device = DeviceContext::open("gpu");
  if (device.ok()) return exit_status(run(*device));
  absl::PrintF("%s\n", device.status().message());
  return kNoGpu;
}
