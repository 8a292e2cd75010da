// From one format to another. Quantising, pruning and compressing run on a device.
//
//   TILEPIPE_RETURN_IF_ERROR(quantize(x, q, stream));  // To whatever format `q` has
//   TILEPIPE_ASSIGN_OR_RETURN(HostOperand small, convert(weights, *format_named("nvfp4"), device));
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <tilepipe/ops/formats/microscaled/quantize.h>
#include <tilepipe/ops/formats/operand.h>
#include <tilepipe/ops/formats/sparse/compress.h>

namespace tilepipe {

// From plain `x` to the format of `out`. Each format's own header has its types and rules. Only the
// data can tell whether `x` is 2:4, so that format needs `errors` for the verdict.
absl::Status quantize(const TensorRef& x, const GemmOperand& out, const Stream& stream,
                      const MicroQuantizeOptions& options = {},
                      const SparseErrorWord* errors = nullptr);

// Back from any format with scales, or with `errors` from 2:4.
absl::Status dequantize(const GemmOperand& x, const TensorRef& out, const Stream& stream,
                        const SparseErrorWord* errors = nullptr);

struct ConversionOptions {
  ScaleRule rule = ScaleRule::kFloor;      // As in `MicroQuantizeOptions`.
  std::optional<float> tensor_scale = {};  // For a format that has one. None computes it.
  bool prune = false;                      // For 2:4: drops the smaller half of each group.
  // Told "quantising", "pruning" or "compressing" as each begins.
  std::function<void(const char*)> on_step = nullptr;
};

// Waits for the result. An operand that has the format already is returned as it is, and blocks of
// 128x128 become blocks of 1x128 with no rounding. Sparse tf32 is rounded, and held as f32.
absl::StatusOr<HostOperand> convert(const HostOperand& operand, Format format,
                                    const DeviceContext& device,
                                    const ConversionOptions& options = {});

// For `precompile`: the kernels that convert bf16 to the format, or with `all_types` all of its
// own.
std::vector<KernelSpec> conversion_kernels(Format format, bool all_types = true);

}  // namespace tilepipe
