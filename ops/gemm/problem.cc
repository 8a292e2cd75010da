#include <algorithm>

#include <tilepipe/ops/gemm/problem.h>
#include <tilepipe/runtime/tuning/mode.h>

namespace tilepipe::detail {
namespace {

using Way = MatrixAccess::Way;

absl::Status check_scaled(const char* values, const char* scales, const GemmOperand& operand) {
  return check_fp8(values, scales, {operand.values, *operand.scales, operand.block});
}

absl::StatusOr<Summing> check_inputs(const GemmCall& call) {
  const auto& [a, b, d, groups, options] = call;
  if (!a.scales && !b.scales) {
    TILEPIPE_RETURN_IF_ERROR(check_plain_inputs({"a", a.values}, {"b", b.values}));
    return is_fp8(a.values.dtype) && !options.fast_accumulation ? Summing::kPromoted
                                                                : Summing::kTensorCores;
  }
  if (!a.scales || !b.scales) {
    return bad_argument("%s has block scales and %s has none; quantise both", a.scales ? "a" : "b",
                        a.scales ? "b" : "a");
  }
  if (a.block != Fp8Block::k1x128)
    return bad_argument("a has blocks of %s; they must be 1x128", name_of(a.block));
  TILEPIPE_RETURN_IF_ERROR(check_scaled("a.values", "a.scales", a));
  TILEPIPE_RETURN_IF_ERROR(check_scaled("b.values", "b.scales", b));
  if (b.block == Fp8Block::k1x128) return Summing::kLineScales;
  if (groups != nullptr && groups->layout == Groups::Layout::kAlongK)
    return bad_argument("b has blocks of 128x128; with groups along K they must be 1x128");
  return Summing::kBlockScales;
}

absl::Status check_output_type(const GemmOperand& d, DType input) {
  if (d.scales) {
    if (d.block != Fp8Block::k1x128)
      return bad_argument("d has blocks of %s; they must be 1x128", name_of(d.block));
    TILEPIPE_RETURN_IF_ERROR(check_type({"d.values", d.values}, {DType::kE4m3}));
    return check_scaled("d.values", "d.scales", d);
  }
  if (d.values.dtype == DType::kI32 && !is_float(input))
    return check_matrices({"d", d.values}, {DType::kI32});
  return check_matrices({"d", d.values},
                        {DType::kBf16, DType::kF16, DType::kF32, DType::kE4m3, DType::kE5m2});
}

absl::Status check_apart(Argument output, const GemmCall& call) {
  const auto& [a, b, d, groups, options] = call;
  if (!a.scales) return check_output(output, {{"a", a.values}, {"b", b.values}});
  return check_output(output, {{"a.values", a.values},
                               {"b.values", b.values},
                               {"a.scales", *a.scales},
                               {"b.scales", *b.scales}});
}

absl::Status check_memory(const GemmCall& call) {
  const Argument d{"d", call.d.values};
  TILEPIPE_RETURN_IF_ERROR(check_apart(d, call));
  if (call.d.scales) {
    TILEPIPE_RETURN_IF_ERROR(check_apart({"d.scales", *call.d.scales}, call));
    TILEPIPE_RETURN_IF_ERROR(check_output({"d.scales", *call.d.scales}, {d}));
  }
  const auto [data, bytes] = call.options.workspace;
  if (bytes == 0) return absl::OkStatus();
  if (data == nullptr || reinterpret_cast<u64>(data) % 16 != 0)
    return bad_argument("the workspace is at %p; it needs an address that is a multiple of 16",
                        data);
  const TensorRef used{data, DType::kU8, {static_cast<i64>(std::min(bytes, kMaxWorkspaceBytes))}};
  TILEPIPE_RETURN_IF_ERROR(check_apart({"the workspace", used}, call));
  return check_output({"the workspace", used}, {d});
}

absl::Status check_halves(const GemmConfig& config, i64 n) {
  if (!config.halves() || !config.scaled()) return absl::OkStatus();
  if (config.summing == Summing::kLineScales)
    return bad_argument("b has blocks of 1x128; a gate of two halves needs 128x128");
  if (n % (i64{2} * kScaleBlock) == 0) return absl::OkStatus();
  return bad_argument("b has %d rows; a gate of two halves needs each to be whole blocks of 128",
                      n);
}

void choose_access(const GemmCall& call, const GroupedShape& shape, GemmConfig& config) {
  const auto fits = [&](const TensorRef& tensor, bool transposed) {
    return transposed ? fits_tma(tensor.transposed(), Way::kTmaLoad)
                      : fits_tma(tensor, Way::kTmaLoad);
  };
  const bool may_transpose = size_of(config.input) == 2;
  const bool a_fits = fits(call.a.values, false);
  const bool b_fits = fits(call.b.values, false);
  config.tma_operands =
      (a_fits || (may_transpose && fits(call.a.values, true))) &&
      (b_fits || (may_transpose && !config.halves() && fits(call.b.values, true)));
  config.a_transposed = config.tma_operands && !a_fits;
  config.b_transposed = config.tma_operands && !b_fits;
  config.tma_scales =
      !config.scaled() || (config.tma_operands && fits(*call.a.scales, true) &&
                           fits(*call.b.scales, config.summing == Summing::kLineScales));
  config.tma_output = !shape.empty() && fits_tma(call.d.values, Way::kTmaStore);
}

}  // namespace

absl::Status check_plain_inputs(Argument a, Argument b) {
  TILEPIPE_RETURN_IF_ERROR(check_matrices(a, {DType::kBf16, DType::kF16, DType::kTf32, DType::kF32,
                                              DType::kE4m3, DType::kE5m2, DType::kI8, DType::kU8}));
  if (is_fp8(a.tensor.dtype)) return check_matrices(b, {DType::kE4m3, DType::kE5m2});
  if (!is_float(a.tensor.dtype)) return check_matrices(b, {DType::kI8, DType::kU8});
  if (size_of(a.tensor.dtype) == 4) return check_matrices(b, {DType::kTf32, DType::kF32});
  return check_matrices(b, {a.tensor.dtype});
}

absl::StatusOr<CheckedGemm> check_call(const GemmCall& call, int device_sms) {
  const auto& [a, b, d, groups, options] = call;
  TILEPIPE_ASSIGN_OR_RETURN(const int sms, usable_sms(device_sms, options));
  TILEPIPE_ASSIGN_OR_RETURN(const Summing summing, check_inputs(call));
  TILEPIPE_RETURN_IF_ERROR(check_output_type(d, a.values.dtype));
  TILEPIPE_ASSIGN_OR_RETURN(
      const GroupedShape shape,
      shape_of_product({a.scales ? "a.values" : "a", a.values.shape},
                       {b.scales ? "b.values" : "b", b.values.shape}, d.values, groups));
  TILEPIPE_ASSIGN_OR_RETURN(const Fusion fusion, fuse(options.epilogue, shape, d.values,
                                                      d.scales ? &*d.scales : nullptr));
  TILEPIPE_RETURN_IF_ERROR(check_memory(call));

  GemmConfig given{.input = as_multiplied(a.values.dtype),
                   .input_b = as_multiplied(b.values.dtype),
                   .output = d.values.dtype,
                   .summing = summing,
                   .grouping = shape.grouping,
                   .epilogue = fusion.config};
  TILEPIPE_RETURN_IF_ERROR(check_halves(given, shape.n));
  choose_access(call, shape, given);
  return CheckedGemm{{.given = given,
                      .m = shape.m,
                      .n = shape.n,
                      .k = shape.k,
                      .groups = shape.groups,
                      .expected_count = shape.expected_count,
                      .sms = sms,
                      .limited = options.max_sms > 0,
                      .constant_weights = options.constant_weights && groups == nullptr,
                      .one_order = needs_one_order(options),
                      .deterministic = use_deterministic_mode(),
                      .workspace_bytes = std::min(options.workspace.bytes, kMaxWorkspaceBytes),
                      .pinned = options.tiling},
                     shape,
                     fusion.params};
}

TensorRef as_bound(TensorRef operand, bool transposed, const GroupedShape& shape) {
  if (shape.grouping == Grouping::kBatch && (operand.rank() == 2 || operand.shape[0] == 1)) {
    operand = {operand.data,
               operand.dtype,
               {shape.groups, operand.rows(), operand.cols()},
               {0, operand.strides.end()[-2], operand.strides.back()}};
  }
  return transposed ? operand.transposed() : operand;
}

}  // namespace tilepipe::detail
