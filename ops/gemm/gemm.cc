#include <tilepipe/ops/blackwell/sm100_gemm.h>
#include <tilepipe/ops/blackwell/sm120_gemm.h>
#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/gemm/repeats.h>
#include <tilepipe/ops/gemm/selection.h>

namespace tilepipe {
namespace {

using detail::CheckedGemm;
using detail::GemmCall;

absl::Status multiply_on_blackwell(const GemmCall& call, const CheckedGemm& checked,
                                   const Stream& stream) {
  const DeviceInfo& info = stream.device().info();
  const GemmConfig& given = checked.problem.given;
  const EpilogueConfig only_bias{.bias = given.epilogue.bias, .paired = given.epilogue.paired};
  if (size_of(given.input) != 2 || size_of(given.output) < 2 || given.grouping != Grouping::kNone ||
      given.epilogue != only_bias || call.options.tiling != GemmTiling{}) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s (%s) has only the plain product of bf16 or f16, with a bias; other types, batches, "
        "groups, epilogues and tilings need sm_90a",
        info.name, info.arch));
  }
  if (checked.shape.empty()) return absl::OkStatus();
  const TensorRef bias{
      reinterpret_cast<void*>(checked.epilogue.bias.address),  // NOLINT(performance-no-int-to-ptr)
      given.epilogue.bias.type,
      {checked.shape.n},
      {checked.epilogue.bias.col_stride}};
  return (info.arch == "sm_100a" ? detail::sm100_gemm : detail::sm120_gemm)(
      call.a.values, call.b.values, call.d.values, given.epilogue.bias.present ? &bias : nullptr,
      stream, call.options.max_sms);
}

absl::Status multiply(const GemmCall& call, const Stream& stream) {
  const DeviceContext& device = stream.device();
  const detail::CallKey key(call, device.info());
  if (const detail::Repeat* known = key.find())
    return known->plan->launch(call, known->params, stream);

  TILEPIPE_ASSIGN_OR_RETURN(const CheckedGemm checked, detail::check_call(call, device.info().sms));
  if (device.info().arch != "sm_90a") return multiply_on_blackwell(call, checked, stream);
  TILEPIPE_RETURN_IF_ERROR(detail::check_counts_if_simulated(call.groups, checked.shape, stream));
  if (checked.shape.empty()) return absl::OkStatus();
  TILEPIPE_ASSIGN_OR_RETURN(
      const auto plan, detail::plan_for(checked.problem, call.options.epilogue.custom, device));
  TILEPIPE_ASSIGN_OR_RETURN(const detail::GemmParams<> params,
                            plan->bind_call(call, checked, device));
  key.keep({plan, params});
  return plan->launch(call, params, stream);
}

}  // namespace

absl::Status gemm(const GemmOperand& a, const GemmOperand& b, const GemmOperand& d,
                  const Stream& stream, const GemmOptions& options) {
  return multiply({a, b, d, nullptr, options}, stream);
}

absl::Status block_scaled_gemm(const Fp8Ref& a, const Fp8Ref& b, const GemmOperand& d,
                               const Stream& stream, const GemmOptions& options) {
  return gemm(a, b, d, stream, options);
}

absl::Status grouped_gemm(const GemmOperand& a, const GemmOperand& b, const GemmOperand& d,
                          const Groups& groups, const Stream& stream, const GemmOptions& options) {
  return multiply({a, b, d, &groups, options}, stream);
}

}  // namespace tilepipe
