// Reads the tensors that the command line names. A `source` is FILE or FILE:NAME, and errors begin
// with the flag.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tilepipe/ops/formats/operand.h>

namespace tilepipe::cli {

// A matrix, or with `allow_experts` also [E, N, K], in whatever format it is stored.
absl::StatusOr<HostOperand> read_operand(const char* flag, const std::string& source,
                                         bool transposed, bool allow_experts);

// The calibrated NVFP4 scale for the activations that multiply --b, if its file has one.
absl::StatusOr<std::optional<float>> read_calibration(const std::string& source);

// [N], or for a B of [E, N, K] also [E, N], in a type that an epilogue reads.
absl::StatusOr<HostOperand> read_bias(const std::string& source, const Extents& b_shape);

// They must add up to `rows`, or if `padded` to no more.
absl::StatusOr<std::vector<i64>> read_counts(const std::string& source, i64 experts, i64 rows,
                                             bool padded);

}  // namespace tilepipe::cli
