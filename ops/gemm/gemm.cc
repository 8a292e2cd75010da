#include <tilepipe/ops/gemm/detail/footprint.h>
#include <tilepipe/ops/gemm/detail/launch_cache.h>
#include <tilepipe/ops/gemm/detail/plan_cache.h>
#include <tilepipe/ops/gemm/detail/problem.h>
#include <tilepipe/ops/gemm/gemm.h>

namespace tilepipe {
namespace {

absl::Status multiply(const detail::GemmCall& call, const Stream& stream) {
  const DeviceContext& device = stream.device();
  const DeviceInfo& info = device.info();
  const detail::CallKey key(call, info);
  if (const detail::CachedLaunch* known = key.find()) return known->call.launch(stream);

  TILEPIPE_ASSIGN_OR_RETURN(const detail::CheckedGemm checked,
                            detail::check_call(call, info.arch, info.sms));
  TILEPIPE_RETURN_IF_ERROR(detail::check_counts_if_simulated(call.groups, checked.shape, stream));
  if (checked.shape.empty()) return absl::OkStatus();
  TILEPIPE_ASSIGN_OR_RETURN(
      const auto plan, detail::plan_for(checked.problem, call.options.epilogue.custom, device));
  TILEPIPE_ASSIGN_OR_RETURN(const detail::BoundCall bound, plan->bind_call(call, checked, device));
  TILEPIPE_RETURN_IF_ERROR(detail::check_footprint(call, checked, bound, stream));
  key.keep({plan, bound});
  return bound.launch(stream);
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
