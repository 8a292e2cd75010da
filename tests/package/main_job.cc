// main_job [DEVICE]: quantises two matrices to FP8, multiplies them, and checks against float64.
#include <tilepipe/ops/formats/fp8/reference.h>
#include <tilepipe/ops/gemm/gemm.h>

#include "outcome.h"

using namespace tilepipe;

namespace {

constexpr i64 kM = 100, kN = 136, kK = 256;

absl::StatusOr<Fp8Tensor> random_fp8(const DeviceContext& device, i64 rows, Fp8Block block,
                                     u64 seed) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto host, HostTensor::normal(DType::kBf16, {rows, kK}, seed));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor x, device.upload(host));
  TILEPIPE_ASSIGN_OR_RETURN(Fp8Tensor quantized, Fp8Tensor::allocate(device, rows, kK, block));
  TILEPIPE_RETURN_IF_ERROR(quantize_fp8(x, quantized, device.stream()));
  // `x` is about to be freed.
  TILEPIPE_RETURN_IF_ERROR(device.stream().synchronize());
  return quantized;
}

absl::StatusOr<HostTensor> values_of(const Fp8Tensor& tensor) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostFp8 host, tensor.download());
  return dequantize(host);
}

absl::Status run(const char* device_name) {
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceContext device, DeviceContext::open(device_name));
  TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor a, random_fp8(device, kM, Fp8Block::k1x128, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor b, random_fp8(device, kN, Fp8Block::k128x128, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d, device.allocate(DType::kBf16, {kM, kN}));
  TILEPIPE_RETURN_IF_ERROR(block_scaled_gemm(a, b, d, device.stream()));

  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host_a, values_of(a));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host_b, values_of(b));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host_d, d.download());
  return judge(check_gemm(host_a, host_b, host_d, DType::kE4m3));
}

}  // namespace

int main(int argc, char** argv) { return exit_status(run(argc > 1 ? argv[1] : "sim:sm90")); }
