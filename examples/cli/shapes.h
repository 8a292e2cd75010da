// The lists of shapes that `tune` and `precompile` take. docs/command.md has the syntax.
#pragma once

#include <string>
#include <vector>

#include <tilepipe/ops/formats/format.h>

#include "commands.h"

namespace tilepipe::cli {

// FP8 with one scale for each tensor, which only shapes can name.
inline constexpr Format kPerTensorFp8 = Format::plain(DType::kE4m3);

struct ProductShape {
  Format format;
  i64 m = 0;  // For each expert, if there are any.
  i64 n = 0;
  i64 k = 0;
  i64 experts = 0;
  std::optional<Format> a_format = {};
  bool also_packed = true;  // Whether to serve tensors that have no padding, too.
  bool power_of_two_scales = false;
};

// "fp8-block:8x4096x4096x7168"
std::string to_string(const ProductShape& shape);

// Those of the command line, and then those of the file. Empty if neither was given.
absl::StatusOr<std::vector<ProductShape>> read_shapes(const ShapeFlags& flags);

// Those of `tilepipe bench` on that architecture.
std::vector<ProductShape> benchmark_shapes(const std::string& arch);

}  // namespace tilepipe::cli
