// The expert layer in the C interface.
#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/experts/expert_layer.h>

using namespace tilepipe;
using namespace tilepipe::capi;

namespace {

// A `tilepipe_experts`, bound to a call.
class BoundExperts {
 public:
  absl::Status bind(Call& call, const tilepipe_experts* experts) {
    TILEPIPE_RETURN_IF_ERROR(check_given({{"experts", experts}}));
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("experts", experts));
    if (given.gate != 0) {
      TILEPIPE_ASSIGN_OR_RETURN(rest_.gate, read_enum("gate", given.gate, Gate::kHalves));
    }
    if (given.activation != 0) {
      TILEPIPE_ASSIGN_OR_RETURN(rest_.activation, read_enum("activation", given.activation,
                                                            Activation{kActivationCount - 1}));
    }
    if (given.gate_limit != 0) rest_.gate_limit = given.gate_limit;
    rest_.limit_gate = given.limit_gate != 0;
    rest_.first_expert = given.first_expert;
    rest_.total_experts = given.total_experts;
    call.bind("up", given.up, Use::kRead, up_);
    call.bind("down", given.down, Use::kRead, down_);
    call.bind("up_bias", given.up_bias, rest_.up_bias);
    call.bind("down_bias", given.down_bias, rest_.down_bias);
    call.bind("value_tensor_scale", given.value_tensor_scale, rest_.value_tensor_scale);
    return call.status();
  }

  Experts view() const {
    Experts experts = rest_;
    experts.up = up_.view();
    experts.down = down_.view();
    return experts;
  }

 private:
  Operand up_;
  Operand down_;
  Experts rest_{.up = TensorRef{}, .down = TensorRef{}};
};

}  // namespace

tilepipe_code tilepipe_expert_layer_workspace_bytes(int64_t tokens, int64_t top_k,
                                                    const tilepipe_experts* experts,
                                                    size_t* bytes) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(check_given({{"bytes", bytes}}));
    Call call;
    BoundExperts bound;
    TILEPIPE_RETURN_IF_ERROR(bound.bind(call, experts));
    TILEPIPE_ASSIGN_OR_RETURN(*bytes, expert_layer_workspace_bytes(tokens, top_k, bound.view()));
    return absl::OkStatus();
  });
}

tilepipe_code tilepipe_expert_layer(tilepipe_device* device, void* stream, const DLTensor* tokens,
                                    const DLTensor* ids, const DLTensor* weights,
                                    const tilepipe_experts* experts, const DLTensor* out,
                                    const tilepipe_expert_layer_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    ExpertLayerOptions chosen{.workspace = {given.workspace, given.workspace_bytes},
                              .batch_invariant = given.batch_invariant != 0,
                              .power_of_two_scales = given.power_of_two_scales != 0,
                              .max_sms = clamped(given.max_sms)};
    Call call(device, stream);
    TensorRef input;
    TensorRef choices;
    TensorRef shares;
    TensorRef output;
    BoundExperts bound;
    call.bind("tokens", tokens, Use::kRead, input);
    call.bind("ids", ids, Use::kRead, choices);
    call.bind("weights", weights, Use::kRead, shares);
    call.bind("out", out, Use::kWrite, output);
    call.bind(chosen.workspace);
    TILEPIPE_RETURN_IF_ERROR(bound.bind(call, experts));
    return call.run([&](const Stream& in) {
      return expert_layer(input, choices, shares, bound.view(), output, in, chosen);
    });
  });
}
