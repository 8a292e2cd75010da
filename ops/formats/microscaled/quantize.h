// Between floats and the microscaled formats, on any device.
//
//   TILEPIPE_RETURN_IF_ERROR(quantize_microscaled(x, q, stream, {.rule = ScaleRule::kRoundUp}));
//   TILEPIPE_RETURN_IF_ERROR(dequantize_microscaled(q, back, stream));
//
// Floats are bf16, f16 or f32, of the shape [N, K] or [E, N, K], with any strides and any K. The
// calls are asynchronous and thread-safe. The first use of a kernel compiles it; after that they
// neither allocate device memory nor synchronise. docs/microscaled.md has the arithmetic.
#pragma once

#include <vector>

#include <tilepipe/ops/formats/microscaled/tensor.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe {

struct MicroQuantizeOptions {
  // `kRoundUp` keeps every element from clamping, and makes a float scale a power of two.
  ScaleRule rule = ScaleRule::kFloor;
  // For NVFP4, fp8-tensor and int8-tensor: `out` already holds the scale of the whole tensor, as
  // for calibrated activations. Otherwise it is computed, which reads `x` a second time.
  bool given_tensor_scale = false;
};

// A block that holds a NaN or an infinity becomes all NaN, and changes no other block.
absl::Status quantize_microscaled(const TensorRef& x, const MicroRef& out, const Stream& stream,
                                  const MicroQuantizeOptions& options = {});

// Each element times its scales, rounded to f32 and then to the type of `out`.
absl::Status dequantize_microscaled(const MicroRef& tensor, const TensorRef& out,
                                    const Stream& stream);

// Writes the scales of `tensor` to `scales` in `layout`, whose shape `scale_shape` gives.
absl::Status convert_scales(const MicroRef& tensor, const TensorRef& scales, ScaleLayout layout,
                            const Stream& stream);

namespace detail {
// The kernels of these calls, for any architecture. Without `all_types`, those that quantise bf16.
std::vector<KernelSpec> micro_quantize_kernels(MicroFormat format, bool all_types);
}  // namespace detail

}  // namespace tilepipe
