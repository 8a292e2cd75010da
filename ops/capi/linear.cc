// A linear layer in the C interface: the tokens are quantised into the workspace, and multiplied.
#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/formats/detail/parts.h>

using namespace tilepipe;
using namespace tilepipe::capi;

namespace {

constexpr u64 kPartAlignment = 256;

// With its leading dimensions as one.
absl::StatusOr<TensorRef> as_matrix(const char* name, const TensorRef& tensor) {
  if (tensor.rank() == 0) return bad_argument("%s has no dimensions; it needs at least 1", name);
  const bool empty = std::ranges::count(tensor.shape, 0) > 0;
  i64 rows = 1;
  i64 stride = tensor.cols();
  for (int i = tensor.rank() - 2; i >= 0; rows *= tensor.shape[i--]) {
    if (tensor.shape[i] == 1 || empty) continue;
    if (rows == 1) stride = tensor.strides[i];
    if (tensor.strides[i] != rows * stride) {
      return bad_argument("%s has the shape %s and the strides %s; its rows must be evenly spaced",
                          name, to_string(tensor.shape), to_string(tensor.strides));
    }
  }
  return TensorRef{
      tensor.data, tensor.dtype, {rows, tensor.cols()}, {stride, tensor.strides.back()}};
}

// Lays the tokens out at the start of `workspace`, and leaves it the rest.
absl::StatusOr<GemmOperand> place_tokens(Format format, const Extents& shape, Scratch& workspace) {
  TILEPIPE_ASSIGN_OR_RETURN(GemmOperand tokens, detail::Placeholders().operand(format, shape));
  u64 used = 0;
  TILEPIPE_RETURN_IF_ERROR(for_each_part(tokens, [&](TensorRef& part) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto reach, reach_of(part));
    part.data = bit_cast<void*>(bit_cast<u64>(workspace.data) + used);
    used += round_up(reach.second, kPartAlignment);
    return absl::OkStatus();
  }));
  if (used > (workspace.data == nullptr ? 0 : workspace.bytes)) {
    return bad_argument("the workspace is %d bytes at %p; these tokens need %d", workspace.bytes,
                        workspace.data, used);
  }
  workspace = {static_cast<u8*>(workspace.data) + used,
               std::min(workspace.bytes - used, kMaxWorkspaceBytes)};
  return tokens;
}

absl::Status check_input_scale(const std::optional<TensorRef>& scale, Format format,
                               bool batch_invariant) {
  if (!scale) {
    if (!batch_invariant || !format.has_one_scale()) return absl::OkStatus();
    return bad_argument(
        "batch_invariant is set, but the scale of %s tokens would be computed from all of them; "
        "give every batch the same input_scale",
        name_of(format));
  }
  if (!format.has_one_scale())
    return bad_argument(
        "input_scale is set, but only nvfp4, fp8-tensor or int8-tensor tokens have one");
  if (scale->dtype == DType::kF32 && std::ranges::count(scale->shape, 1) == scale->rank())
    return absl::OkStatus();
  return bad_argument("input_scale is %s %s; it must be one f32", name_of(scale->dtype),
                      to_string(scale->shape));
}

absl::StatusOr<GemmOperand> quantize_tokens(const TensorRef& x, Format format,
                                            const std::optional<TensorRef>& input_scale,
                                            GemmOptions& options, const Stream& stream) {
  TILEPIPE_ASSIGN_OR_RETURN(GemmOperand tokens, place_tokens(format, x.shape, options.workspace));
  if (input_scale)
    (tokens.affine ? tokens.affine->scales : *tokens.tensor_scale).data = input_scale->data;
  const ScaleRule rule = options.power_of_two_scales ? ScaleRule::kRoundUp : ScaleRule::kFloor;
  TILEPIPE_RETURN_IF_ERROR(quantize(x, tokens, stream, {rule, input_scale.has_value()}));
  return tokens;
}

absl::Status check_layer(const TensorRef& x, const Extents& weight, const TensorRef& y) {
  if (weight.size() != 2)
    return bad_argument("weight has the shape %s; it must be [N, K]", to_string(weight));
  if (x.rank() == 0 || x.cols() != weight[1])
    return bad_argument("x has the shape %s; its last size must be %d", to_string(x.shape),
                        weight[1]);
  Extents wanted = x.shape;
  wanted.back() = weight[0];
  return detail::check_shape({"y", y}, wanted, "to match x and weight");
}

}  // namespace

tilepipe_code tilepipe_linear(tilepipe_device* device, void* stream, const DLTensor* x,
                              const tilepipe_operand* weight, const DLTensor* y,
                              const tilepipe_linear_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    TILEPIPE_ASSIGN_OR_RETURN(const size_t number,
                              read_enum("token_format", given.token_format, kFormats.size() - 1));
    const Format format = kFormats.at(number).format;
    if (format.two_of_four)
      return bad_argument("token_format is sparse; it must be plain or scaled");
    GemmOptions chosen{.batch_invariant = given.batch_invariant != 0,
                       .constant_weights = given.constant_weights != 0,
                       .workspace = {given.workspace, given.workspace_bytes},
                       .power_of_two_scales = given.power_of_two_scales != 0};
    Call call(device, stream);
    TensorRef input;
    Operand stored;
    TensorRef output;
    std::optional<TensorRef> input_scale;
    call.bind("x", x, Use::kRead, input);
    call.bind("weight", weight, Use::kRead, stored);
    call.bind("y", y, Use::kWrite, output);
    call.bind("bias", given.bias, chosen.epilogue.bias);
    call.bind("input_scale", given.input_scale, input_scale);
    call.bind(chosen.workspace);
    return call.run([&](const Stream& in) -> absl::Status {
      const GemmOperand b = stored.view();
      TILEPIPE_RETURN_IF_ERROR(check_layer(input, b.shape(), output));
      TILEPIPE_RETURN_IF_ERROR(check_input_scale(input_scale, format, chosen.batch_invariant));
      TILEPIPE_ASSIGN_OR_RETURN(const TensorRef rows, as_matrix("x", input));
      TILEPIPE_ASSIGN_OR_RETURN(const TensorRef d, as_matrix("y", output));
      if (format.is_plain()) {
        chosen.workspace.bytes = std::min(chosen.workspace.bytes, kMaxWorkspaceBytes);
        return gemm(rows, b, d, in, chosen);
      }
      TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand a,
                                quantize_tokens(rows, format, input_scale, chosen, in));
      return gemm(a, b, d, in, chosen);
    });
  });
}
