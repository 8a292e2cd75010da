// Refuses a product that is too large for the simulator's checks, before it runs.
#pragma once

#include <tilepipe/ops/gemm/detail/launch.h>

namespace tilepipe::detail {

// It counts only memory that one launch is sure to touch. The simulator reports the rest when it
// gets there.
absl::Status check_footprint(const GemmCall& call, const CheckedGemm& checked,
                             const BoundCall& bound, const Stream& stream);

}  // namespace tilepipe::detail
