// One product, from operands on the host to a checked result on the host.
#pragma once

#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/gemm/fused_reference.h>

#include "workbench.h"

namespace tilepipe::cli {

// `tilepipe::convert`, with its progress shown, and its refusals in the command's words.
absl::StatusOr<HostOperand> convert(const Workbench& bench, const HostOperand& operand,
                                    Format format, ConversionOptions options);

struct RunOptions {
  DType output = DType::kBf16;
  bool batch_invariant = false;
  bool explain = false;  // Prints the kernel and why it was chosen.
  bool warm = false;     // Runs it once untimed first, so that the time has no compilation in it.
  // Plain and FP8 operands get the library's own strides, and not those that a file has.
  bool padded = false;
  // Without that, a plain operand lies as [K, rows].
  bool a_transposed = false;
  bool b_transposed = false;
  bool power_of_two_scales = false;
};

struct ProductResult {
  HostOperand d;  // Plain. Rows that no expert has are zero.
  double seconds = 0;
};

absl::StatusOr<ProductResult> multiply(const Workbench& bench, const HostProduct& product,
                                       const RunOptions& options);

// Prints the kernel's error in `d`, on the operands of `multiplied`, and the loss from converting
// those of `given` to them. kAborted above the bound.
absl::Status check(const Workbench& bench, const HostProduct& given, const HostProduct& multiplied,
                   const HostTensor& d);

}  // namespace tilepipe::cli
