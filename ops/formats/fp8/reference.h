// Block-scaled FP8 on the host, to check the kernels against.
#pragma once

#include <tilepipe/ops/formats/fp8/quantize.h>

namespace tilepipe {

// What `quantize_fp8` must give, byte for byte.
absl::StatusOr<HostFp8> reference_quantize_fp8(const HostTensor& x, Fp8Block block,
                                               ScaleRule rule = ScaleRule::kFloor);

// value * scale, exactly, in f64.
absl::StatusOr<HostTensor> dequantize(const HostFp8& tensor);

}  // namespace tilepipe
