// A matrix named on the command line, and its conversion to a format that the kernels multiply.
#pragma once

#include <optional>
#include <string>

#include <tilepipe/ops/quantize/quantize.h>

#include "workbench.h"

namespace tilepipe::cli {

enum class Format : u8 { kBf16, kF16, kFp8Block };

const char* name_of(Format format);
absl::StatusOr<Format> parse_format(const char* flag, const std::string& text);

// As it is stored: `plain`, unless it is `scaled`.
struct Operand {
  HostTensor plain;
  std::optional<HostFp8> scaled;

  const HostTensor& stored() const { return scaled ? scaled->values : plain; }
  i64 rows() const { return stored().shape()[0]; }
  i64 cols() const { return stored().shape()[1]; }
  // "[768, 3072] f32"
  std::string describe() const;
  // The numbers that it stands for.
  absl::StatusOr<HostTensor> values() const;
};

// `source` is FILE or FILE:NAME, and `flag` is what errors call it.
absl::StatusOr<Operand> read_operand(const char* flag, const std::string& source, bool transposed);

// With the row stride that TMA needs; `view` has the matrix's own shape.
struct DeviceMatrix {
  DeviceTensor storage;
  TensorRef view;
};
absl::StatusOr<DeviceMatrix> upload_matrix(const DeviceContext& device, const HostTensor& matrix);

// Stored FP8 is kept as it is wherever its scales allow. Anything else is quantised on the device.
absl::StatusOr<Fp8Tensor> to_fp8(const Workbench& bench, const Operand& operand, Fp8Block block);

}  // namespace tilepipe::cli
