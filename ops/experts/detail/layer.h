// A call of the expert layer: its sizes, its checks, and its intermediates in the workspace.
#pragma once

#include <tilepipe/ops/experts/expert_layer.h>

namespace tilepipe::detail {

struct LayerCall {
  const TensorRef& tokens;
  const TensorRef& ids;
  const TensorRef& weights;
  const Experts& experts;
  const TensorRef& out;
  const ExpertLayerOptions& options;
};

struct LayerSizes {
  i64 tokens = 0;
  i64 top_k = 0;
  i64 experts = 0;
  i64 hidden = 0;
  i64 inner = 0;

  // The products have a row for each, since all may be of the experts here.
  i64 choices() const { return tokens * top_k; }

  // Refuses shapes that do not fit together, and sizes past the limits.
  static absl::StatusOr<LayerSizes> of(i64 tokens, i64 top_k, const Experts& experts);
};

// All but the memory. `arch` is as in `DeviceInfo`.
absl::StatusOr<LayerSizes> check_layer(const LayerCall& call, const std::string& arch);
// The workspace must have `bytes`, and neither it nor `out` may overlap an input.
absl::Status check_layer_memory(const LayerCall& call, size_t bytes);

// What tokens of the type `wide` become, to be multiplied by these weights.
Format staged_format(DType wide, const GemmOperand& weights);
// The gate and its limit, as steps of a product.
GemmEpilogue gate_steps(const Experts& experts);
// Whether the kernel for few tokens applies the whole gate, so that it never needs a launch.
bool is_always_fused(const Experts& experts);

// Views of the workspace, in layouts that TMA can address.
struct LayerWorkspace {
  TensorRef one;            // f32 [1]
  TensorRef counts;         // i32 [experts]
  TensorRef rows;           // i32 [choices]; these three are the kernels' `Routes`.
  TensorRef local_experts;  // i32 [choices]
  TensorRef weights;        // f32 [choices]
  GemmOperand gathered;     // [choices, hidden]
  GemmOperand activated;    // [choices, inner]
  TensorRef sums;           // f32 [choices, 2 * inner], for a gate with a launch of its own.
  TensorRef results;        // [choices, hidden], in the memory of `sums`.
  size_t bytes = 0;

  // `wide` is the tokens' type. No memory is touched.
  static LayerWorkspace at(const void* address, const LayerSizes& sizes, const Experts& experts,
                           DType wide);
};

}  // namespace tilepipe::detail
