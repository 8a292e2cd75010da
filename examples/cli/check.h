// `--check`: a product in float64 on the host. docs/command.md gives the bound.
#pragma once

#include "product.h"

namespace tilepipe::cli {

// Prints the kernel's error in `d`, on the operands of `multiplied`, and the loss from converting
// those of `given` to them. kAborted above the bound.
absl::Status check(const Workbench& bench, const Product& given, const Product& multiplied,
                   const HostTensor& d);

}  // namespace tilepipe::cli
