// The affine formats on the host, to check the kernels against.
#pragma once

#include <tilepipe/ops/formats/affine/tensor.h>

namespace tilepipe {

// What `quantize_affine` must give, byte for byte.
absl::StatusOr<HostAffine> reference_quantize_affine(const HostTensor& x, Format format,
                                                     ScaleRule rule = ScaleRule::kFloor);

// (value - zero) * scale, exactly, in f64.
absl::StatusOr<HostTensor> dequantize(const HostAffine& tensor);

// The weights, in f64, as a product with bf16 or f16 `tokens` has them: it rounds the scale to that
// type, and then its product with the value. `host` is a view of row-major host memory.
absl::StatusOr<HostTensor> reference_unpack(const AffineRef& host, DType tokens);

}  // namespace tilepipe
