// Checks and times a block-scaled GEMM, for this example and for explicit_gemm.
#pragma once

#include <tilepipe/ops/formats/fp8/reference.h>

#include "../example.h"
#include "../timing/compare.h"

namespace tilepipe::scaled_gemm {

template <class K>
absl::Status launch(const Stream& stream, const Fp8Ref& a, const Fp8Ref& b, const TensorRef& d) {
  const DeviceContext& device = stream.device();
  typename K::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a.values, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "b", b.values, p.b));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "a's scales", a.scales.transposed(), p.a_scales));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "b's scales", b.scales, p.b_scales));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d", d, p.d));
  p.schedule = K::Tiles::over(p.d.rows, p.d.cols);
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<K>(device));
  return kernel.launch(stream, kernel.persistent_blocks(p.schedule.count()), p);
}

inline absl::StatusOr<HostFp8> random_fp8(const Extents& shape, Fp8Block block, u64 seed) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values, HostTensor::normal(DType::kF32, shape, seed));
  return reference_quantize_fp8(values, block);
}

template <class K> absl::Status run(const DeviceContext& device, i64 k) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostFp8 host_a, random_fp8({300, k}, Fp8Block::k1x128, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const HostFp8 host_b, random_fp8({520, k}, Fp8Block::k128x128, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor a, Fp8Tensor::upload(device, host_a));
  TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor b, Fp8Tensor::upload(device, host_b));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d, device.allocate(DType::kBf16, {300, 520}));
  TILEPIPE_RETURN_IF_ERROR(launch<K>(device.stream(), a, b, d));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor wide_a, dequantize(host_a));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor wide_b, dequantize(host_b));
  TILEPIPE_RETURN_IF_ERROR(check(d, 0x1p-8, reference_gemm(wide_a, wide_b)));

  if (device.info().simulated) return absl::OkStatus();
  return timing::compare_with_cublaslt(device, {true, 4096, 4096, 7168},
                                       [](const timing::Operands& x, const Stream& stream) {
                                         return launch<K>(stream, x.a, x.b, x.d);
                                       });
}

}  // namespace tilepipe::scaled_gemm
