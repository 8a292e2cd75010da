// The microscaled formats on the host, to check the kernels against.
//
//   TILEPIPE_ASSIGN_OR_RETURN(HostMicro q, reference_quantize_microscaled(x, MicroFormat::kNvFp4));
//   TILEPIPE_ASSIGN_OR_RETURN(HostTensor exact, dequantize(q));
#pragma once

#include <optional>

#include <tilepipe/ops/formats/microscaled/tensor.h>

namespace tilepipe {

// What `quantize_microscaled` must give, byte for byte. `x` is rounded to f32 first. `rule` is for
// the MX formats, and `tensor_scale` for NVFP4, where the default is to compute it from `x`.
absl::StatusOr<HostMicro> reference_quantize_microscaled(
    const HostTensor& x, MicroFormat format, ScaleRule rule = ScaleRule::kFloor,
    std::optional<float> tensor_scale = std::nullopt);

// Each element times its scales, exactly, in f64.
absl::StatusOr<HostTensor> dequantize(const HostMicro& tensor);

}  // namespace tilepipe
