// Between floats and the affine formats, on any device.
//
//   TILEPIPE_RETURN_IF_ERROR(quantize_affine(tokens, q, stream));
//   TILEPIPE_RETURN_IF_ERROR(dequantize_affine(q, back, stream));
//
// Floats are bf16, f16 or f32, with any strides. The calls are asynchronous and thread-safe, and
// once their kernels are compiled neither allocate nor synchronise. docs/affine.md has the rules.
#pragma once

#include <vector>

#include <tilepipe/ops/formats/affine/tensor.h>
#include <tilepipe/ops/formats/microscaled/quantize.h>

namespace tilepipe {

// To e4m3, int8 or INT4 with no zero points. With `kRoundUp` the scales are powers of two. With
// `given_tensor_scale`, a scale for the whole matrix is read from `out`, as for calibrated tokens.
absl::Status quantize_affine(const TensorRef& x, const AffineRef& out, const Stream& stream,
                             const MicroQuantizeOptions& options = {});

// (value - zero) * scale, rounded to f32 and then to the type of `out`.
absl::Status dequantize_affine(const AffineRef& tensor, const TensorRef& out, const Stream& stream);

namespace detail {
// The kernels of these calls. Without `all_types`, the one that quantises bf16.
std::vector<KernelSpec> affine_quantize_kernels(Format format, bool all_types);
}  // namespace detail

}  // namespace tilepipe
