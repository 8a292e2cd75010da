// One product from host matrices to a host result, and its check against float64.
#pragma once

#include "operand.h"
#include "workbench.h"

namespace tilepipe::cli {

struct Product {
  Format format = Format::kBf16;
  Operand a;  // As they were multiplied.
  Operand b;
  HostTensor d;
  double seconds = 0;
};

// `warm` first runs it once untimed, so that the time has no compilation in it.
absl::StatusOr<Product> multiply(const Workbench& bench, const Operand& a, const Operand& b,
                                 Format format, DType output, bool warm);

// Prints the kernel's error and the loss from converting `a` and `b`. kAborted above the bound.
absl::Status check(const Workbench& bench, const Operand& a, const Operand& b,
                   const Product& product);

}  // namespace tilepipe::cli
