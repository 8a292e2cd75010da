// The tensors that make up an operand: their checks, and their shapes and strides.
#pragma once

#include <string>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/formats/detail/padded.h>
#include <tilepipe/ops/formats/microscaled/quantize.h>
#include <tilepipe/ops/formats/operand.h>

namespace tilepipe::detail {

// Refuses a format that is not of `kFormats`, and a shape that it cannot have.
absl::Status check_format(Format format, const Extents& shape);

// The types and the shapes of the parts. Messages call them `name.values` and so on.
absl::Status check_parts(const std::string& name, const GemmOperand& operand);

// Of a microscaled tensor that has one: f32, for all its matrices or for each.
absl::Status check_tensor_scale(const std::string& name, const MicroRef& tensor);

// Of a view of host memory whose scales, if it has any, are not interleaved.
absl::StatusOr<HostOperand> copy_of(const GemmOperand& view);

// `check_output` against each part of a checked operand that a kernel reads.
absl::Status check_apart(Argument output, const std::string& name, const GemmOperand& operand);

// Of INT4 parts whose values are packed, and so have room for more than `k`.
GemmOperand as_packed(const AffineRef& parts);

// Refuses options that mean nothing for the format.
absl::Status check_quantize_options(Format format, const MicroQuantizeOptions& options);

// Sets f32 scales, one for each matrix along the first dimension, to 0.
absl::Status clear_scales(const TensorRef& scales, const Stream& stream);

// Makes views with no memory behind them, far enough apart not to overlap.
class Placeholders {
 public:
  TensorRef tensor(DType type, const Extents& shape);
  // As `DeviceOperand::allocate` lays it out, or with an `arch` as `upload_weights` does there.
  absl::StatusOr<GemmOperand> operand(Format format, const Extents& shape,
                                      const std::string& arch = "");

 private:
  u64 address_ = 0;
};

}  // namespace tilepipe::detail
