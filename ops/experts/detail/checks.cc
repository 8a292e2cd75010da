#include <tilepipe/ops/detail/views.h>
#include <tilepipe/ops/experts/detail/layer.h>
#include <tilepipe/ops/experts/device/detail/dispatch_kernel.h>
#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/gemm/detail/fusion.h>
#include <tilepipe/ops/gemm/pairing.h>

namespace tilepipe::detail {
namespace {

// With these, every grid and every index of a kernel fits an int.
constexpr i64 kMostChoices = i64{1} << 24;
constexpr i64 kMostLayerCols = i64{1} << 16;
constexpr i64 kMostExpertIds = i64{1} << 62;

constexpr std::initializer_list<DType> kLayerFloats = {DType::kBf16, DType::kF16, DType::kF32};

absl::Status check_range(const char* name, i64 value, i64 least, i64 most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return bad_argument("%s is %d; it must be %d to %d", name, value, least, most);
}

absl::Status check_expert_weights(const char* name, const GemmOperand& weights, DType tokens,
                                  const std::string& arch) {
  TILEPIPE_RETURN_IF_ERROR(check_parts(name, weights));
  const Format format = weights.format();
  if (format.is_affine() && !format.has_kernel_blocks()) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s is %s; no product takes those blocks of scales", name, full_name_of(format)));
  }
  if (can_multiply(staged_format(tokens, weights), format, arch)) return absl::OkStatus();
  return bad_argument(
      "%s is %s and tokens is %s; plain experts must have the tokens' type, and microscaled ones "
      "need bf16 tokens",
      name, name_of(format), name_of(tokens));
}

absl::Status check_expert_bias(const char* name, const std::optional<TensorRef>& bias,
                               const Extents& shape) {
  if (!bias) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(check_shape({name, *bias}, shape, "to match the experts"));
  return check_argument({name, *bias}, kLayerFloats);
}

absl::Status check_expert_gate(const Experts& experts, i64 count) {
  if (experts.gate != Gate::kInterleaved && experts.gate != Gate::kHalves) {
    return bad_argument("experts.gate is %d; it must be kInterleaved or kHalves",
                        static_cast<int>(experts.gate));
  }
  TILEPIPE_RETURN_IF_ERROR(check_range("experts.activation", static_cast<i64>(experts.activation),
                                       0, kActivationCount - 1));
  TILEPIPE_RETURN_IF_ERROR(is_gate_limited(gate_steps(experts)).status());
  if (!experts.value_tensor_scale) return absl::OkStatus();
  const Argument scale{"experts.value_tensor_scale", *experts.value_tensor_scale};
  if (!experts.up.format().tensor_scale || experts.gate != Gate::kHalves) {
    return bad_argument("%s is set, but experts.up is %s with %s; it must be nvfp4 in halves",
                        scale.name, name_of(experts.up.format()),
                        experts.gate == Gate::kHalves ? "halves" : "interleaved gates");
  }
  if (!experts.up.tensor_scale)
    return bad_argument("experts.up has no tensor_scale; nvfp4 needs one");
  TILEPIPE_RETURN_IF_ERROR(check_shape(scale, Extents{count}, "to match the experts"));
  return check_matrix(scale.name, scale.tensor, DType::kF32);
}

absl::Status check_experts(const Experts& experts, const LayerSizes& sizes, DType tokens,
                           const std::string& arch) {
  TILEPIPE_RETURN_IF_ERROR(check_expert_weights("experts.up", experts.up, tokens, arch));
  TILEPIPE_RETURN_IF_ERROR(check_expert_weights("experts.down", experts.down, tokens, arch));
  TILEPIPE_RETURN_IF_ERROR(
      check_expert_bias("experts.up_bias", experts.up_bias, {sizes.experts, 2 * sizes.inner}));
  TILEPIPE_RETURN_IF_ERROR(
      check_expert_bias("experts.down_bias", experts.down_bias, {sizes.experts, sizes.hidden}));
  TILEPIPE_RETURN_IF_ERROR(check_expert_gate(experts, sizes.experts));
  TILEPIPE_RETURN_IF_ERROR(
      check_range("experts.first_expert", experts.first_expert, 0, kMostExpertIds));
  const i64 end = experts.first_expert + sizes.experts;
  if (experts.total_experts == 0 || experts.total_experts >= end) return absl::OkStatus();
  return bad_argument(
      "experts.total_experts is %d; it must be 0, or at least %d, where the experts here end",
      experts.total_experts, end);
}

absl::Status check_layer_options(const ExpertLayerOptions& options, const Experts& experts) {
  if (options.max_sms < 0)
    return bad_argument("max_sms is %d; it must be positive, or 0 for all", options.max_sms);
  const Format up = experts.up.format();
  const Format down = experts.down.format();
  if (!options.power_of_two_scales || up.is_block_fp8() || down.is_block_fp8())
    return absl::OkStatus();
  return bad_argument(
      "power_of_two_scales is set, but experts.up is %s and experts.down is %s; it needs "
      "block-scaled FP8",
      name_of(up), name_of(down));
}

// Of every input but the tokens.
absl::Status check_apart_from_inputs(Argument output, const LayerCall& call) {
  const Experts& experts = call.experts;
  TILEPIPE_RETURN_IF_ERROR(check_output(output, {{"ids", call.ids}, {"weights", call.weights}}));
  for (const auto& [name, input] : {std::pair{"experts.up_bias", &experts.up_bias},
                                    {"experts.down_bias", &experts.down_bias},
                                    {"experts.value_tensor_scale", &experts.value_tensor_scale}}) {
    if (*input) TILEPIPE_RETURN_IF_ERROR(check_output(output, {{name, **input}}));
  }
  TILEPIPE_RETURN_IF_ERROR(check_apart(output, "experts.up", experts.up));
  return check_apart(output, "experts.down", experts.down);
}

}  // namespace

GemmEpilogue gate_steps(const Experts& experts) {
  return {.activation = experts.activation,
          .gate = experts.gate,
          .gate_limit = experts.gate_limit,
          .limit_gate = experts.limit_gate};
}

absl::StatusOr<LayerSizes> LayerSizes::of(i64 tokens, i64 top_k, const Experts& experts) {
  const Extents up = experts.up.shape();
  const Extents down = experts.down.shape();
  if (up.size() != 3 || up[1] % 2 != 0 || down != Extents{up[0], up[2], up[1] / 2}) {
    return bad_argument(
        "experts.up has the shape %s and experts.down %s; they must be [E, 2 * inner, hidden] and "
        "[E, hidden, inner]",
        to_string(up), to_string(down));
  }
  const LayerSizes sizes{tokens, top_k, up[0], up[2], down[2]};
  TILEPIPE_RETURN_IF_ERROR(
      check_range("the number of experts", sizes.experts, 1, DispatchParams::kMostExperts));
  TILEPIPE_RETURN_IF_ERROR(
      check_range("the experts' hidden size", sizes.hidden, 1, kMostLayerCols));
  TILEPIPE_RETURN_IF_ERROR(check_range("the experts' inner size", sizes.inner, 1, kMostLayerCols));
  TILEPIPE_RETURN_IF_ERROR(check_range("top_k", top_k, 1, DispatchParams::kThreads));
  TILEPIPE_RETURN_IF_ERROR(check_range("the number of tokens", tokens, 0, kMostChoices / top_k));
  return sizes;
}

absl::StatusOr<LayerSizes> check_layer(const LayerCall& call, const std::string& arch) {
  const auto& [tokens, ids, weights, experts, out, options] = call;
  TILEPIPE_RETURN_IF_ERROR(check_argument({"tokens", tokens}, {DType::kBf16, DType::kF16}));
  TILEPIPE_RETURN_IF_ERROR(check_argument({"ids", ids}, {DType::kI32, DType::kI64}));
  TILEPIPE_RETURN_IF_ERROR(check_argument({"weights", weights}, kLayerFloats));
  TILEPIPE_RETURN_IF_ERROR(check_argument({"out", out}, kLayerFloats));
  TILEPIPE_ASSIGN_OR_RETURN(const LayerSizes sizes,
                            LayerSizes::of(tokens.rows(), ids.cols(), experts));
  TILEPIPE_RETURN_IF_ERROR(
      check_shape({"tokens", tokens}, sizes.tokens, sizes.hidden, "to match the experts"));
  TILEPIPE_RETURN_IF_ERROR(check_shape({"ids", ids}, sizes.tokens, sizes.top_k, "to match tokens"));
  TILEPIPE_RETURN_IF_ERROR(check_shape({"weights", weights}, ids.shape, "to match ids"));
  TILEPIPE_RETURN_IF_ERROR(check_shape({"out", out}, tokens.shape, "to match tokens"));
  TILEPIPE_RETURN_IF_ERROR(check_experts(experts, sizes, tokens.dtype, arch));
  TILEPIPE_RETURN_IF_ERROR(check_layer_options(options, experts));
  return sizes;
}

absl::Status check_layer_memory(const LayerCall& call, size_t bytes) {
  const Argument tokens{"tokens", call.tokens};
  const Argument out{"out", call.out};
  // The first launch has read the tokens long before the last writes.
  if (!is_same_view(call.out, call.tokens)) TILEPIPE_RETURN_IF_ERROR(check_output(out, {tokens}));
  TILEPIPE_RETURN_IF_ERROR(check_apart_from_inputs(out, call));
  if (bytes == 0) return absl::OkStatus();

  const Scratch& given = call.options.workspace;
  if (given.bytes < bytes) {
    return bad_argument(
        "the workspace has %d bytes; it needs %d, as expert_layer_workspace_bytes says",
        given.bytes, bytes);
  }
  if (given.data == nullptr || bit_cast<u64>(given.data) % 16 != 0) {
    return bad_argument("the workspace is at %p; it needs an address that is a multiple of 16",
                        given.data);
  }
  const TensorRef used{given.data, DType::kU8, {static_cast<i64>(bytes)}};
  TILEPIPE_RETURN_IF_ERROR(check_output({"the workspace", used}, {tokens, out}));
  return check_apart_from_inputs({"the workspace", used}, call);
}

}  // namespace tilepipe::detail
