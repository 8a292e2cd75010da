// Reads the tensors that the command line names. A `source` is a file, an index of shards or a
// model's folder, with or without :NAME, and errors begin with the flag.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tilepipe/ops/formats/stored/checkpoint.h>

namespace tilepipe::cli {

struct Source {
  std::string path;
  std::optional<std::string> name;

  static Source of(const std::string& text);
  // Whether it is a folder or an index, and names no weight.
  bool is_model() const;
};

struct Reading {
  bool raw = false;
  bool transposed = false;
  bool allow_experts = false;
};

// Of any shape.
absl::StatusOr<HostOperand> read_weight(const char* flag, const std::string& source,
                                        bool raw = false);

// A matrix, or with `allow_experts` also [E, N, K], in whatever format it is stored.
absl::StatusOr<HostOperand> read_operand(const char* flag, const std::string& source, Reading how);

// The calibrated scale for the activations that multiply --b, if its file has one.
absl::StatusOr<std::optional<float>> read_calibration(const std::string& source);

// [N], or for a B of [E, N, K] also [E, N], in a type that an epilogue reads.
absl::StatusOr<HostOperand> read_bias(const std::string& source, const Extents& b_shape);

// They must add up to `rows`, or if `padded` to no more.
absl::StatusOr<std::vector<i64>> read_counts(const std::string& source, i64 experts, i64 rows,
                                             bool padded);

}  // namespace tilepipe::cli
