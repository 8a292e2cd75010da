// What a step of an epilogue reads from global memory: a bias, scales or a residual. The host fills
// one with `bind_step` from bind.h.
#pragma once

#include <tilepipe/layout/element_types.h>

namespace tilepipe {

// Which indices of the output select an element.
enum class Per : u8 {
  kGroup,    // One value, or one for each expert.
  kRow,      // A token's.
  kColumn,   // An output feature's, of each expert.
  kElement,  // A matrix like the output.
};

// Strides are in elements, and 0 along what is broadcast.
struct StepInput {
  u64 address = 0;
  i64 batch_stride = 0;
  i64 row_stride = 0;
  i64 col_stride = 0;
};

}  // namespace tilepipe
