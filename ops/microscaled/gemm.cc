#include <tilepipe/ops/microscaled/binding.h>
#include <tilepipe/ops/microscaled/gemm.h>
#include <tilepipe/ops/microscaled/hopper.h>
#include <tilepipe/ops/microscaled/product.h>

namespace tilepipe {
namespace {

using detail::UnpackingCall;

// NVFP4's scales as an epilogue takes them: one, or a column with one for each matrix.
TensorRef factors_of(const TensorRef& scales) {
  if (scales.cols() == 1) return scales;
  return {scales.data, scales.dtype, {scales.cols(), 1}, {scales.strides[0], 1}};
}

absl::Status check_side(const char* name, const MicroRef& operand, const TensorRef& d) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro(name, operand));
  return detail::check_output_beside({"d", d}, name, operand);
}

absl::Status fuse_with_tensor_scales(UnpackingCall& call, GemmEpilogue epilogue,
                                     const TensorRef& d) {
  const bool scaled_a = call.micro_tokens != nullptr;
  if (epilogue.b_scale || (scaled_a && epilogue.a_scale)) {
    return bad_argument("the epilogue has %s; a microscaled operand brings its own scales",
                        epilogue.b_scale ? "b_scale" : "a_scale");
  }
  if (scaled_a && call.micro_tokens->format == MicroFormat::kNvFp4)
    epilogue.a_scale = factors_of(call.micro_tokens->tensor_scale);
  if (call.packed != nullptr && call.packed->tensor_scale) {
    epilogue.b_scale = factors_of(*call.packed->tensor_scale);
  } else if (call.format == MicroFormat::kNvFp4) {
    epilogue.b_scale = factors_of(call.stored->tensor_scale);
  }
  TILEPIPE_ASSIGN_OR_RETURN(call.fusion, detail::fuse(epilogue, call.shape, d));
  return absl::OkStatus();
}

absl::StatusOr<UnpackingCall> check_call(const MicroActivations& a, const MicroWeights& b,
                                         const TensorRef& d, const Groups* groups,
                                         const GemmOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_matrices({"d", d}, {DType::kBf16, DType::kF16, DType::kF32}));
  UnpackingCall call{.plain_tokens = std::get_if<TensorRef>(&a.form),
                     .micro_tokens = std::get_if<MicroRef>(&a.form),
                     .stored = std::get_if<MicroRef>(&b.form),
                     .constant_weights = options.constant_weights};
  if (call.micro_tokens != nullptr) {
    TILEPIPE_RETURN_IF_ERROR(check_side("a", *call.micro_tokens, d));
  } else {
    TILEPIPE_RETURN_IF_ERROR(detail::check_matrices({"a", *call.plain_tokens}, {DType::kBf16}));
    TILEPIPE_RETURN_IF_ERROR(detail::check_output({"d", d}, {{"a", *call.plain_tokens}}));
  }
  const PreparedWeights* prepared =
      call.stored == nullptr ? std::get<const PreparedWeights*>(b.form) : nullptr;
  if (prepared != nullptr) {
    const detail::PreparedForm& form = detail::form_of(*prepared);
    call.packed = std::get_if<detail::PackedTensor>(&form);
    if (call.packed == nullptr) call.stored = &std::get<MicroTensor>(form).view();
    call.constant_weights = true;  // Nothing can write them.
  } else {
    TILEPIPE_RETURN_IF_ERROR(check_side("b", *call.stored, d));
  }
  call.format = prepared != nullptr ? prepared->format() : call.stored->format;

  const Extents a_shape =
      call.micro_tokens != nullptr ? call.micro_tokens->shape() : call.plain_tokens->shape;
  const Extents b_shape = prepared != nullptr ? prepared->shape() : call.stored->shape();
  if (groups != nullptr && groups->layout == Groups::Layout::kAlongK) {
    return absl::UnimplementedError(
        "the groups are kAlongK, which would cut through blocks of scales; use kContiguous or "
        "kMasked");
  }
  if (options.epilogue.gate == Gate::kHalves) {
    return absl::UnimplementedError(
        "the gate is kHalves; microscaled weights need kInterleaved, with the gates in even rows");
  }
  TILEPIPE_ASSIGN_OR_RETURN(call.shape,
                            detail::shape_of_product({"a", a_shape}, {"b", b_shape}, d, groups));
  TILEPIPE_RETURN_IF_ERROR(fuse_with_tensor_scales(call, options.epilogue, d));
  return call;
}

// What Blackwell's kernels lack for this call, or null.
const char* missing_on_blackwell(const UnpackingCall& call, const GemmOptions& options) {
  EpilogueConfig rest = call.fusion.config;
  rest.a_scale = rest.b_scale = {};
  rest.bias = {};
  rest.paired = true;
  if (call.micro_tokens == nullptr) return "a in bf16 (quantise it with quantize_microscaled)";
  if (call.packed != nullptr) return "weights that were prepared for another device";
  if (block_of(call.micro_tokens->format) != block_of(call.format))
    return "nvfp4 times an MX format";
  if (call.shape.grouping != Grouping::kNone) return "a batch or groups";
  if (rest.has_steps()) return "an epilogue other than a bias";
  return options.tiling != GemmTiling{} ? "a choice of tiling" : nullptr;
}

absl::Status check_device(const UnpackingCall& call, const DeviceInfo& info,
                          const GemmOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(detail::usable_sms(info.sms, options).status());
  const char* missing = info.arch == "sm_90a" ? nullptr : missing_on_blackwell(call, options);
  if (missing == nullptr) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat(
      "microscaled_gemm with %s needs sm_90a, and %s is %s", missing, info.name, info.arch));
}

absl::Status multiply_on_blackwell(const UnpackingCall& call, const TensorRef& d,
                                   const Stream& stream, const GemmOptions& options) {
  detail::MicroProduct product{detail::as_bytes(*call.micro_tokens), detail::as_bytes(*call.stored),
                               d, std::nullopt, options.max_sms};
  if (const std::optional<TensorRef>& bias = options.epilogue.bias) {
    product.bias = {bias->data, bias->dtype, {call.shape.n}, {call.fusion.params.bias.col_stride}};
  }
  return stream.device().info().arch == "sm_100a" ? detail::microscaled_gemm_sm100(product, stream)
                                                  : detail::microscaled_gemm_sm120(product, stream);
}

absl::Status multiply(const MicroActivations& a, const MicroWeights& b, const TensorRef& d,
                      const Groups* groups, const Stream& stream, const GemmOptions& options) {
  const DeviceInfo& info = stream.device().info();
  TILEPIPE_ASSIGN_OR_RETURN(const UnpackingCall call, check_call(a, b, d, groups, options));
  TILEPIPE_RETURN_IF_ERROR(check_device(call, info, options));
  TILEPIPE_RETURN_IF_ERROR(detail::check_counts_if_simulated(groups, call.shape, stream));
  if (call.shape.empty()) return absl::OkStatus();
  if (info.arch != "sm_90a") return multiply_on_blackwell(call, d, stream, options);
  return detail::microscaled_gemm_sm90(call, d, groups, stream, options);
}

}  // namespace

absl::Status microscaled_gemm(const MicroActivations& a, const MicroWeights& b, const TensorRef& d,
                              const Stream& stream, const GemmOptions& options) {
  return multiply(a, b, d, nullptr, stream, options);
}

absl::Status microscaled_grouped_gemm(const MicroActivations& a, const MicroWeights& b,
                                      const TensorRef& d, const Groups& groups,
                                      const Stream& stream, const GemmOptions& options) {
  return multiply(a, b, d, &groups, stream, options);
}

absl::StatusOr<std::string> explain_microscaled_gemm(const MicroActivations& a,
                                                     const MicroWeights& b, const TensorRef& d,
                                                     const DeviceContext& device,
                                                     const GemmOptions& options,
                                                     const std::optional<Groups>& groups) {
  TILEPIPE_ASSIGN_OR_RETURN(const UnpackingCall call,
                            check_call(a, b, d, groups ? &*groups : nullptr, options));
  TILEPIPE_RETURN_IF_ERROR(check_device(call, device.info(), options));
  if (call.shape.empty()) return "d is empty, so nothing runs\n";
  if (device.info().arch == "sm_90a") return detail::explain_sm90(call, d, device, options);
  return absl::StrFormat("the block-scaled kernel of %s, which has one tiling for %s times %s\n",
                         device.info().arch, name_of(call.micro_tokens->format),
                         name_of(call.format));
}

}  // namespace tilepipe
