// The arguments of a product that is known by its shape alone, for `tune` and `precompile`.
#pragma once

#include <array>
#include <vector>

#include <tilepipe/ops/gemm/planning.h>

#include "shapes.h"

namespace tilepipe::cli {

class StandIn {
 public:
  // With no memory behind its tensors. The format must be one that `gemm` takes.
  static absl::StatusOr<StandIn> of(const ProductShape& shape, const ShapeFlags& flags,
                                    bool batch_invariant);

  // Gives every tensor memory, with random values in it, as a kernel's speed depends on them.
  absl::Status allocate(const DeviceContext& device);

  const GemmArguments& arguments() const { return arguments_; }
  // Without a workspace and with the largest, since the candidates can differ.
  std::array<GemmOptions, 2> options() const;

 private:
  StandIn(GemmArguments arguments, i64 rows_of_expert)
      : arguments_(std::move(arguments)), rows_of_expert_(rows_of_expert) {}

  GemmArguments arguments_;
  i64 rows_of_expert_;
  GemmOptions options_;
  TensorRef workspace_;
  std::vector<DeviceBuffer> memory_;
};

// Whether `gemm` multiplies this format, and so has a choice of kernels for it.
bool is_for_gemm(Format format);

}  // namespace tilepipe::cli
