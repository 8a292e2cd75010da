// A mixture-of-experts layer: tokens and their choices of experts in, the combined output out.
//
//   const Experts experts{.up = gate_and_up, .down = down};
//   TILEPIPE_ASSIGN_OR_RETURN(size_t bytes, expert_layer_workspace_bytes(most, top_k, experts));
//   TILEPIPE_RETURN_IF_ERROR(
//       expert_layer(x, ids, weights, experts, out, stream, {.workspace = {memory, bytes}}));
//
// A call is at most five launches. The host never learns the counts, so it does not wait, a graph
// of it follows new ids, and it repeats bit for bit. docs/experts.md has the formats and limits.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe {

// The E experts on this device. Each computes down * (activation(gate) * value), where the gates
// and the values are up * token. Both matrices may have any format that `grouped_gemm` multiplies
// by the tokens, as stored or from `DeviceOperand::upload_weights`.
struct Experts {
  GemmOperand up;                           // [E, 2 * inner, hidden]: the gates and the values.
  GemmOperand down;                         // [E, hidden, inner]
  std::optional<TensorRef> up_bias = {};    // [E, 2 * inner], in bf16, f16 or f32.
  std::optional<TensorRef> down_bias = {};  // [E, hidden]
  // f32 [E], for NVFP4 in halves: the second half's own tensor scale. `up` then has the gates'.
  std::optional<TensorRef> value_tensor_scale = {};
  Gate gate = Gate::kHalves;  // Where the gates are among the rows of `up`.
  Activation activation = Activation::kSilu;
  float gate_limit = 7;  // These two are as in `GemmEpilogue`.
  bool limit_gate = false;
  i64 first_expert = 0;  // The id of the first of these experts.
  // Of all ranks together, which only helps to choose the kernels. 0 is `first_expert` + E.
  i64 total_experts = 0;
};

struct ExpertLayerOptions {
  // At least `expert_layer_workspace_bytes`, at a multiple of 16 bytes. It needs no clearing. Give
  // each stream its own.
  Scratch workspace = {};
  // A token's bits depend on nothing but that token, its choices and the experts.
  bool batch_invariant = false;
  // Block-scaled FP8: promises that the experts' scales are powers of two, and rounds the tokens'
  // up to such. See `GemmOptions`.
  bool power_of_two_scales = false;
  int max_sms = 0;  // The products leave the other SMs to other streams. 0 is all.
};

// out[t] = the sum over k of weights[t, k] * expert[ids[t, k]](tokens[t]), in f32 in the order of
// k.
//
//   tokens   [T, hidden]   bf16 or f16
//   ids      [T, top_k]    i32 or i64
//   weights  [T, top_k]    f32, bf16 or f16
//   out      [T, hidden]   bf16, f16 or f32; it may be `tokens` itself
//
// Any strides work. An id outside [first_expert, first_expert + E), such as -1, adds nothing
// whatever its weight, so a token with no expert here gets zeros.
absl::Status expert_layer(const TensorRef& tokens, const TensorRef& ids, const TensorRef& weights,
                          const Experts& experts, const TensorRef& out, const Stream& stream,
                          const ExpertLayerOptions& options);

// Enough for up to so many tokens, on any device and with any options. It reads only `gate` and the
// shapes and formats of `up` and `down`, so the experts' addresses may be null.
absl::StatusOr<size_t> expert_layer_workspace_bytes(i64 tokens, i64 top_k, const Experts& experts);

// For `precompile`: the kernels that this call gets on a card of `arch` with `sms` SMs and no
// tuning table. No memory is read, and the workspace is not needed.
absl::StatusOr<std::vector<KernelSpec>> expert_layer_kernels(
    const TensorRef& tokens, const TensorRef& ids, const TensorRef& weights, const Experts& experts,
    const TensorRef& out, const std::string& arch, int sms, const ExpertLayerOptions& options = {});

}  // namespace tilepipe
