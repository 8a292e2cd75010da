// The expert layer in float64 on the host, to check the device against.
//
//   const HostExperts experts{.up = gate_and_up, .down = down};
//   TILEPIPE_ASSIGN_OR_RETURN(HostTensor expected, reference_expert_layer(x, ids, weights,
//   experts)); const double error = relative_error(out, expected);
#pragma once

#include <optional>

#include <tilepipe/ops/experts/expert_layer.h>
#include <tilepipe/ops/gemm/reference.h>

namespace tilepipe {

// The members mean what those of `Experts` do.
struct HostExperts {
  HostOperand up;
  HostOperand down;
  std::optional<HostOperand> up_bias = {};  // Plain, as are the next two.
  std::optional<HostOperand> down_bias = {};
  std::optional<HostOperand> value_tensor_scale = {};
  Gate gate = Gate::kHalves;
  Activation activation = Activation::kSilu;
  float gate_limit = 7;
  bool limit_gate = false;
  i64 first_expert = 0;

  // Of host memory. Ops need device memory instead.
  Experts view() const;
};

// f64 [T, hidden]. It rounds the A of each product as the device does, since FP8's own loss of a
// few percent would hide small mistakes. Of the options, only `power_of_two_scales` matters.
absl::StatusOr<HostTensor> reference_expert_layer(const HostTensor& tokens, const HostTensor& ids,
                                                  const HostTensor& weights,
                                                  const HostExperts& experts,
                                                  const ExpertLayerOptions& options = {});

}  // namespace tilepipe
