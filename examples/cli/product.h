// One product, from operands on the host to a result on the host.
#pragma once

#include <optional>
#include <vector>

#include <tilepipe/ops/gemm/options.h>

#include "operand.h"
#include "workbench.h"

namespace tilepipe::cli {

struct Product {
  Operand a;
  Operand b;
  std::optional<Operand> bias = {};             // Plain: [N], or [E, N].
  std::optional<std::vector<i64>> counts = {};  // The rows of A for each expert of B.
  Activation activation = Activation::kNone;
  Gate gate = Gate::kNone;
  DType output = DType::kBf16;

  Extents output_shape() const { return {a.rows(), b.rows() / (gate == Gate::kNone ? 1 : 2)}; }
};

struct RunOptions {
  bool batch_invariant = false;
  bool explain = false;  // Prints the kernel and why it was chosen.
  bool warm = false;     // Runs it once untimed first, so that the time has no compilation in it.
};

struct ProductResult {
  HostTensor d;  // Rows that no expert has are zero.
  double seconds = 0;
};

// The operands must be in formats that `choose_formats` pairs.
absl::StatusOr<ProductResult> multiply(const Workbench& bench, const Product& product,
                                       const RunOptions& options);

}  // namespace tilepipe::cli
