#include <algorithm>

#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/ops/gemm/selection.h>

namespace tilepipe {
namespace {

using detail::BoundPlan;
using detail::CheckedGemm;
using detail::GemmCall;
using detail::GemmProblem;
using detail::Selection;

GemmCall call_of(const GemmArguments& arguments, const GemmOptions& options) {
  return {arguments.a, arguments.b, arguments.d, arguments.groups ? &*arguments.groups : nullptr,
          options};
}

absl::StatusOr<CheckedGemm> check_for_hopper(const GemmCall& call, const DeviceContext& device) {
  TILEPIPE_RETURN_IF_ERROR(detail::require_arch(device, "a choice among GEMM kernels", "sm_90a"));
  return detail::check_call(call, device.info().sms);
}

std::string reason_for(const TuningChoice& choice, const GemmProblem& problem) {
  using Reason = TuningChoice::Reason;
  const std::string reason =
      choice.reason == Reason::kFilter ? "TILEPIPE_AUTOTUNE_BLOCK_* asks for it"
      : choice.reason == Reason::kCost || !choice.microseconds
          ? "it has the lowest estimate"
          : absl::StrFormat("it was the fastest when tuned, at %.2f us", *choice.microseconds);
  return reason + detail::what_narrows(problem);
}

GemmChoice describe(const Selection& selection, const TuningChoice& tuned,
                    const GemmProblem& problem, const GemmOptions& options) {
  GemmChoice choice{
      {},
      tuned.index,
      reason_for(tuned, problem),
      BoundPlan(selection.ranked[tuned.index].plan, options.epilogue.custom).kernel.type};
  for (const auto& [plan, estimate] : selection.ranked) {
    choice.candidates.push_back({plan.tiling(), estimate.blocks, estimate.waves,
                                 estimate.cycles / detail::kCyclesPerMicrosecond, estimate.limit,
                                 plan.workspace_bytes(problem)});
  }
  return choice;
}

}  // namespace

absl::StatusOr<GemmArguments> placeholders_for(const GemmShape& shape) {
  const auto [m, n, k, experts, input, output, block_scaled] = shape;
  if (std::min({m, n, k, experts}) < 0 || std::max({m, n, k, experts}) > kMaxMatrixExtent) {
    return bad_argument("the shape is %d x %d x %d with %d experts; each must be 0 to %d", m, n, k,
                        experts, kMaxMatrixExtent);
  }
  absl::Status sizes;
  u64 address = 0;
  const auto place = [&](DType type, Extents extents) {
    const i64 cols =
        std::exchange(extents.back(), round_up<i64>(extents.back(), 16 / size_of(type)));
    sizes.Update(byte_size(type, extents).status());
    address += u64{1} << 50;
    TensorRef view{bit_cast<void*>(address), type, sizes.ok() ? extents : Extents{0}};
    view.shape.back() = cols;
    return view;
  };
  const i64 rows = m * std::max<i64>(experts, 1);
  const Extents weights = experts > 0 ? Extents{experts, n, k} : Extents{n, k};
  GemmArguments arguments{place(input, {rows, k}), place(input, weights), place(output, {rows, n})};
  if (block_scaled) {
    arguments.a.scales = place(DType::kF32, {ceil_div<i64>(k, kScaleBlock), rows}).transposed();
    arguments.b.scales = place(DType::kF32, scale_shape(weights, Fp8Block::k128x128));
    arguments.b.block = Fp8Block::k128x128;
  }
  if (experts > 0) arguments.groups = Groups{place(DType::kI32, {experts})};
  TILEPIPE_RETURN_IF_ERROR(sizes);
  return arguments;
}

std::string to_string(const GemmChoice& choice) {
  if (choice.chosen >= choice.candidates.size()) return choice.reason + "\n";
  std::string text =
      absl::StrFormat("%s\nbecause %s\n%s\n\n  %-58s %6s %6s %12s  %s\n",
                      to_string(choice.candidates[choice.chosen].tiling), choice.reason,
                      choice.kernel, "candidate", "blocks", "waves", "estimated us", "limited by");
  for (size_t i = 0; i < std::min(choice.candidates.size(), detail::kTunedPlans); ++i) {
    const GemmCandidate& each = choice.candidates[i];
    absl::StrAppendFormat(&text, "%c %-58s %6d %6d %12.1f  %s\n", i == choice.chosen ? '*' : ' ',
                          to_string(each.tiling), each.blocks, each.waves, each.estimated_us,
                          each.limit);
  }
  return text;
}

absl::StatusOr<GemmChoice> explain_gemm(const GemmArguments& arguments, const DeviceContext& device,
                                        const GemmOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const CheckedGemm checked,
                            check_for_hopper(call_of(arguments, options), device));
  if (checked.shape.empty()) return GemmChoice{{}, 0, "d is empty, so nothing runs", ""};
  TILEPIPE_ASSIGN_OR_RETURN(const Selection selection, Selection::of(checked.problem));
  TILEPIPE_ASSIGN_OR_RETURN(const TuningChoice choice,
                            selection.tuner.choose(selection.problem_text, device));
  return describe(selection, choice, checked.problem, options);
}

absl::StatusOr<size_t> gemm_workspace_bytes(const GemmArguments& arguments,
                                            const DeviceContext& device,
                                            const GemmOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(CheckedGemm checked,
                            detail::check_call(call_of(arguments, options), device.info().sms));
  if (checked.shape.empty() || device.info().arch != "sm_90a") return 0;
  checked.problem.workspace_bytes = kMaxWorkspaceBytes;
  TILEPIPE_ASSIGN_OR_RETURN(const auto ranked, detail::rank_plans(checked.problem));
  return ranked[0].plan.workspace_bytes(checked.problem);
}

absl::StatusOr<std::vector<KernelSpec>> gemm_kernels(const GemmArguments& arguments, int sms,
                                                     const GemmOptions& options,
                                                     bool all_candidates) {
  if (sms < 1) return bad_argument("sms is %d; it must be positive", sms);
  TILEPIPE_ASSIGN_OR_RETURN(const CheckedGemm checked,
                            detail::check_call(call_of(arguments, options), sms));
  std::vector<KernelSpec> kernels;
  if (checked.shape.empty()) return kernels;
  TILEPIPE_ASSIGN_OR_RETURN(const auto ranked, detail::rank_plans(checked.problem));
  for (size_t i = 0; i < std::min(ranked.size(), all_candidates ? detail::kTunedPlans : 1); ++i) {
    kernels.push_back(BoundPlan(ranked[i].plan, options.epilogue.custom).kernel);
    if (ranked[i].plan.slices > 1)
      kernels.push_back(detail::finalize_kernel(DType::kF32, checked.problem.given.output));
  }
  return kernels;
}

absl::StatusOr<GemmChoice> tune_gemm(const GemmArguments& arguments, const Stream& stream,
                                     const GemmOptions& options, const TuningOptions& tuning) {
  const DeviceContext& device = stream.device();
  const GemmCall call = call_of(arguments, options);
  TILEPIPE_ASSIGN_OR_RETURN(const CheckedGemm checked, check_for_hopper(call, device));
  if (checked.shape.empty()) return explain_gemm(arguments, device, options);
  TILEPIPE_ASSIGN_OR_RETURN(const Selection selection, Selection::of(checked.problem));
  std::vector<BoundPlan> plans;
  plans.reserve(selection.tuner.configs().size());
  for (size_t i = 0; i < selection.tuner.configs().size(); ++i)
    plans.emplace_back(selection.ranked[i].plan, options.epilogue.custom);
  const auto plan_of = [&](const TuningConfig& config) -> const BoundPlan& {
    return plans[selection.tuner.index_of(config)];
  };

  const EpilogueConfig& steps = checked.problem.given.epilogue;
  TuningWork work{.launch = [&](const TuningConfig& config, const Stream& on) -> absl::Status {
                    TILEPIPE_ASSIGN_OR_RETURN(const auto params,
                                              plan_of(config).bind_call(call, checked, device));
                    return plan_of(config).launch(call, params, on);
                  },
                  .outputs = {arguments.d.values},
                  .overwrites = !arguments.groups && !steps.c.present && !steps.residual.present,
                  .prepare =
                      [&](const TuningConfig& config) {
                        const KernelSpec& kernel = plan_of(config).kernel;
                        return kernel.module.kernel(device, kernel.type).status();
                      }};
  if (arguments.d.scales) work.outputs.push_back(*arguments.d.scales);
  // The tensor cores' own FP8 sums keep 14 bits, so their order shows even in f32.
  if (options.fast_accumulation && size_of(arguments.d.values.dtype) > 1) work.tolerance = 0.02;
  TILEPIPE_ASSIGN_OR_RETURN(const TuningChoice choice,
                            selection.tuner.tune(selection.problem_text, work, stream, tuning));
  return describe(selection, choice, checked.problem, options);
}

}  // namespace tilepipe
