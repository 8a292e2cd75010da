#include <algorithm>

#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/gemm/detail/problem.h>
#include <tilepipe/runtime/tuning/mode.h>

namespace tilepipe::detail {
namespace {

// Says what to change, where only an element type or a block keeps two operands from a kernel.
absl::Status check_near_miss(const GemmOperand& a, const GemmOperand& b) {
  const Format left = a.format();
  const Format right = b.format();
  if (left.is_block_fp8() && right.is_block_fp8())
    return bad_argument("a has blocks of %s; they must be 1x128", name_of(a.block));
  if (left.is_block_fp8() && right.is_plain())
    return bad_argument("a has block scales and b has none; quantise both");
  if (left.is_plain() && (right.is_block_fp8() || right.is_affine()))
    return check_type({"a", a.values}, {DType::kBf16, DType::kF16});
  if (left.is_plain() && right.is_microscaled()) return check_type({"a", a.values}, {DType::kBf16});
  if (left.scale || right.scale) return absl::OkStatus();

  // A sparse operand's type is the one to match.
  const Argument first = b.meta ? Argument{"b.values", b.values} : Argument{"a", a.values};
  const Argument second = b.meta ? Argument{"a", a.values} : Argument{"b", b.values};
  const DType type = first.tensor.dtype;
  TILEPIPE_RETURN_IF_ERROR(check_type(first, {DType::kBf16, DType::kF16, DType::kTf32, DType::kF32,
                                              DType::kE4m3, DType::kE5m2, DType::kI8, DType::kU8}));
  if (is_fp8(type)) return check_type(second, {DType::kE4m3, DType::kE5m2});
  if (!is_float(type)) return check_type(second, {DType::kI8, DType::kU8});
  if (size_of(type) == 4) return check_type(second, {DType::kTf32, DType::kF32});
  return check_type(second, {type});
}

absl::StatusOr<const GemmFamily*> find_family(const GemmCall& call, const std::string& arch) {
  const Format a = call.a.format();
  const Format b = call.b.format();
  const Format d = call.d.format();
  if (a.two_of_four && b.two_of_four)
    return absl::UnimplementedError("a is sparse, b is sparse; only one operand may be");
  const GemmFamily* anywhere = family_for(a, b, "");
  if (anywhere == nullptr) TILEPIPE_RETURN_IF_ERROR(check_near_miss(call.a, call.b));
  const GemmFamily* here = family_for(a, b, arch);
  if (anywhere == nullptr ||
      !(d.is_plain() ||
        (d.is_block_fp8() && (here != nullptr ? here : anywhere)->narrows_output))) {
    return absl::UnimplementedError(
        absl::StrFormat("a is %s, b is %s and d is %s; no product takes those formats together",
                        name_of(a), name_of(b), name_of(d)));
  }
  if (here != nullptr) return here;
  return absl::UnimplementedError(absl::StrFormat("%s times %s needs %s, and the device is %s",
                                                  name_of(a), name_of(b), anywhere->arch, arch));
}

absl::Status check_microscaled(const GemmCall& call) {
  const auto& [a, b, d, groups, options] = call;
  if (a.packed) return bad_argument("a is prepared as weights; only b can be");
  if (groups != nullptr && groups->layout == Groups::Layout::kAlongK) {
    return absl::UnimplementedError(
        "the groups are kAlongK, which would cut through blocks of scales; use kContiguous or "
        "kMasked");
  }
  return absl::OkStatus();
}

absl::Status check_no_second_scale(const char* name, const GemmOperand& operand, bool given) {
  if (!given || !(operand.micro_format || operand.format().has_outer_scales()))
    return absl::OkStatus();
  return bad_argument("the epilogue has %s; %s operand brings its own scales", name,
                      operand.micro_format ? "a microscaled" : "an " + name_of(operand.format()));
}

// The values alone, where the epilogue applies the scales.
Format as_summed(Format format) {
  return format.has_outer_scales() ? Format::plain(format.element) : format;
}

// What the epilogue multiplies by for an operand: a value or a vector, or one for each matrix.
std::optional<TensorRef> outer_scales(const GemmOperand& operand, std::optional<TensorRef> given) {
  if (const auto& scales = operand.tensor_scale)
    return TensorRef{scales->data, scales->dtype, {scales->cols(), 1}, {scales->strides[0], 1}};
  if (!operand.format().has_outer_scales()) return given;
  TensorRef scales = operand.affine->scales;
  scales.shape.pop_back();
  scales.strides.pop_back();
  return scales;
}

GemmEpilogue with_outer_scales(const GemmCall& call) {
  GemmEpilogue epilogue = call.options.epilogue;
  epilogue.a_scale = outer_scales(call.a, epilogue.a_scale);
  epilogue.b_scale = outer_scales(call.b, epilogue.b_scale);
  return epilogue;
}

absl::Status check_overlap(const GemmCall& call) {
  const auto apart = [&](Argument output) {
    TILEPIPE_RETURN_IF_ERROR(check_apart(output, "a", call.a));
    return check_apart(output, "b", call.b);
  };
  TILEPIPE_RETURN_IF_ERROR(apart({"d", call.d.values}));
  if (!call.d.scales) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(apart({"d.scales", *call.d.scales}));
  return check_output({"d.scales", *call.d.scales}, {{"d", call.d.values}});
}

// Whether a sum must run straight along K, with no split: for batch invariance, and for the same
// bits on cards of any size.
bool needs_one_order(const GemmOptions& options) {
  return options.batch_invariant || deterministic_level() == DeterministicMode::kGpuToGpu;
}

}  // namespace

const GemmFamily* family_for(Format a, Format b, const std::string& arch) {
  const auto takes = [&](const GemmFamily& family) {
    return (arch.empty() || family.is_on(arch)) &&
           (family.multiplies(a, b) || family.multiplies(as_summed(a), as_summed(b)));
  };
  for (const GemmFamily* family :
       {&kDenseFamily, &kSparseFamily, &kUnpackingFamily, &kAffineFamily}) {
    if (takes(*family)) return family;
  }
  for (const GemmFamily& family : blackwell_families()) {
    if (takes(family)) return &family;
  }
  return nullptr;
}

absl::StatusOr<CheckedGemm> check_call(const GemmCall& call, const std::string& arch,
                                       int device_sms) {
  const auto& [a, b, d, groups, options] = call;
  if (options.max_sms < 0)
    return bad_argument("max_sms is %d; it must be positive, or 0 for all", options.max_sms);
  TILEPIPE_ASSIGN_OR_RETURN(const GemmFamily* family, find_family(call, arch));
  TILEPIPE_RETURN_IF_ERROR(check_parts("a", a));
  TILEPIPE_RETURN_IF_ERROR(check_parts("b", b));
  TILEPIPE_RETURN_IF_ERROR(check_parts("d", d));
  if (b.micro_format) TILEPIPE_RETURN_IF_ERROR(check_microscaled(call));
  TILEPIPE_RETURN_IF_ERROR(
      check_no_second_scale("b_scale", b, options.epilogue.b_scale.has_value()));
  TILEPIPE_RETURN_IF_ERROR(
      check_no_second_scale("a_scale", a, options.epilogue.a_scale.has_value()));
  if (options.power_of_two_scales && !(a.format().is_block_fp8() && b.format().is_block_fp8())) {
    return bad_argument(
        "power_of_two_scales is set, but a is %s and b is %s; both must be block-scaled FP8",
        name_of(a.format()), name_of(b.format()));
  }
  TILEPIPE_RETURN_IF_ERROR(family->check(call));
  const bool fp8 = a.format().is_block_fp8();
  TILEPIPE_ASSIGN_OR_RETURN(
      const GroupedShape shape,
      shape_of_product({fp8 ? "a.values" : "a", a.shape()}, {fp8 ? "b.values" : "b", b.shape()},
                       d.values, groups));
  TILEPIPE_ASSIGN_OR_RETURN(const Fusion fusion, fuse(with_outer_scales(call), shape, d.values,
                                                      d.scales ? &*d.scales : nullptr));
  TILEPIPE_RETURN_IF_ERROR(check_overlap(call));

  const bool promoted = !a.scales && is_fp8(a.values.dtype) && !options.fast_accumulation;
  GemmProblem problem{
      .family = family,
      .given = {.input = as_multiplied(a.format().element),
                .input_b = as_multiplied(b.format().element),
                .output = d.values.dtype,
                .summing = promoted ? Summing::kPromoted : Summing::kTensorCores,
                .grouping = shape.grouping,
                .tma_output = fits_tma(d.values, MatrixAccess::Way::kTmaStore),
                .epilogue = fusion.config},
      .m = shape.m,
      .n = shape.n,
      .k = shape.k,
      .groups = shape.groups,
      .expected_count = shape.expected_count,
      .sms = options.max_sms == 0 ? device_sms : std::min(options.max_sms, device_sms),
      .limits_sms = options.max_sms > 0,
      .constant_weights = (options.constant_weights || b.constant) && groups == nullptr,
      .one_order = needs_one_order(options),
      .deterministic = use_deterministic_mode(),
      .pinned = options.tiling};
  // Each role walks the counts of a few groups, or of groups with many tiles, soon enough.
  problem.given.indexes_groups =
      problem.given.work().clips_rows() && shape.groups > (shape.expected_count < 512 ? 8 : 64);
  family->describe(call, problem);
  return CheckedGemm{problem, shape, fusion.params};
}

}  // namespace tilepipe::detail
