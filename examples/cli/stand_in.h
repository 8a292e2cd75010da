// The arguments of a product that is known by its shape alone, for `tune` and `precompile`.
#pragma once

#include <array>
#include <vector>

#include <tilepipe/ops/gemm/planning.h>

#include "shapes.h"

namespace tilepipe::cli {

class StandIn {
 public:
  // One for each form that the tensors can have on `arch`, where those differ: packed as `matmul`
  // has them, and then with the library's strides, for a B that is stored and one that is prepared.
  // They have no memory behind them.
  static absl::StatusOr<std::vector<StandIn>> of(const ProductShape& shape, const ShapeFlags& flags,
                                                 bool batch_invariant, const std::string& arch);
  // Gives every tensor memory, with random values in it, as a kernel's speed depends on them.
  absl::Status allocate(const DeviceContext& device);

  const GemmArguments& arguments() const { return arguments_; }
  // Without a workspace and with the largest, since the candidates can differ.
  std::array<GemmOptions, 2> options() const;

 private:
  StandIn(GemmArguments arguments, i64 rows_of_expert)
      : arguments_(std::move(arguments)), rows_of_expert_(rows_of_expert) {}

  void add_options(const ProductShape& shape, const ShapeFlags& flags, bool batch_invariant);

  GemmArguments arguments_;
  i64 rows_of_expert_;
  GemmOptions options_;
  TensorRef workspace_;
  std::vector<DeviceBuffer> memory_;
};

}  // namespace tilepipe::cli
