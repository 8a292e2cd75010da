#include <algorithm>

#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/gemm/detail/plan_cache.h>
#include <tilepipe/ops/gemm/detail/problem.h>
#include <tilepipe/ops/gemm/pairing.h>
#include <tilepipe/ops/gemm/planning.h>

namespace tilepipe {
namespace {

using detail::BoundPlan;
using detail::CheckedGemm;
using detail::GemmCall;
using detail::GemmProblem;
using detail::TunablePlans;

GemmCall call_of(const GemmArguments& arguments, const GemmOptions& options) {
  return {arguments.a, arguments.b, arguments.d, arguments.groups ? &*arguments.groups : nullptr,
          options};
}

absl::StatusOr<CheckedGemm> check_on(const GemmCall& call, const DeviceContext& device) {
  return detail::check_call(call, device.info().arch, device.info().sms);
}

std::string reason_for(const TuningChoice& choice, const GemmProblem& problem,
                       const detail::RankedPlan& chosen) {
  using Reason = TuningChoice::Reason;
  const std::string reason =
      choice.reason == Reason::kFilter ? "TILEPIPE_AUTOTUNE_BLOCK_* asks for it"
      : choice.reason == Reason::kCost || !choice.microseconds
          ? "it has the lowest estimate"
          : absl::StrFormat("it was the fastest when tuned, at %.2f us", *choice.microseconds);
  return reason + detail::what_narrows(problem, chosen.plan);
}

GemmChoice describe(const TunablePlans& choices, const TuningChoice& tuned,
                    const GemmProblem& problem, const GemmOptions& options) {
  GemmChoice choice{
      {},
      tuned.index,
      reason_for(tuned, problem, choices.ranked[tuned.index]),
      kernel_of(problem, choices.ranked[tuned.index].plan.config, options.epilogue.custom).type};
  for (const detail::RankedPlan& each : choices.ranked) {
    const auto& [plan, estimate, rank] = each;
    choice.candidates.push_back({plan.tiling(), estimate.blocks, estimate.waves,
                                 estimate.microseconds(), estimate.limit,
                                 plan.workspace_bytes(problem), is_tuned(each)});
  }
  return choice;
}

}  // namespace

absl::StatusOr<GemmArguments> placeholders_for(const GemmShape& shape) {
  const auto& [m, n, k, experts, input, output, block_scaled, format, a_format, prepared_for] =
      shape;
  if (std::min({m, n, k, experts}) < 0 || std::max({m, n, k, experts}) > kMaxMatrixExtent) {
    return bad_argument("the shape is %d x %d x %d with %d experts; each must be 0 to %d", m, n, k,
                        experts, kMaxMatrixExtent);
  }
  const Format b =
      format.value_or(block_scaled ? Format::fp8(Fp8Block::k128x128) : Format::plain(input));
  const Format a = a_format.value_or(
      usual_format_of_a(Format::plain(b.two_of_four ? b.element : DType::kBf16), b));
  const i64 rows = m * std::max<i64>(experts, 1);
  std::string target;
  if (!prepared_for.empty()) {
    TILEPIPE_ASSIGN_OR_RETURN(target, detail::target_of(prepared_for));
  }
  detail::Placeholders place;
  TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand left, place.operand(a, {rows, k}));
  TILEPIPE_ASSIGN_OR_RETURN(
      const GemmOperand right,
      place.operand(b, experts > 0 ? Extents{experts, n, k} : Extents{n, k}, target));
  TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand d, place.operand(Format::plain(output), {rows, n}));
  GemmArguments arguments{left, right, d};
  if (block_scaled && !format) arguments.a.values.dtype = arguments.b.values.dtype = input;
  if (experts > 0) arguments.groups = Groups{place.tensor(DType::kI32, {experts})};
  return arguments;
}

std::string to_string(const GemmChoice& choice) {
  if (choice.chosen >= choice.candidates.size()) return choice.reason + "\n";
  std::string text =
      absl::StrFormat("%s\nbecause %s\n%s\n\n  %-72s %6s %6s %12s  %s\n",
                      to_string(choice.candidates[choice.chosen].tiling), choice.reason,
                      choice.kernel, "candidate", "blocks", "waves", "estimated us", "limited by");
  int listed = 0;
  for (size_t i = 0; i < choice.candidates.size(); ++i) {
    const GemmCandidate& each = choice.candidates[i];
    // Other settings of the kernel before have its estimate.
    const bool repeats = i > 0 && detail::kernel_in(each.tiling) ==
                                      detail::kernel_in(choice.candidates[i - 1].tiling);
    listed += repeats ? 0 : 1;
    if (i != choice.chosen && (repeats || listed > detail::kTunedKernels)) continue;
    absl::StrAppendFormat(&text, "%c %-72s %6d %6d %12.1f  %s\n", i == choice.chosen ? '*' : ' ',
                          to_string(each.tiling), each.blocks, each.waves, each.estimated_us,
                          each.limit);
  }
  return text;
}

absl::StatusOr<GemmChoice> explain_gemm(const GemmArguments& arguments, const DeviceContext& device,
                                        const GemmOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const CheckedGemm checked,
                            check_on(call_of(arguments, options), device));
  if (checked.shape.empty()) return GemmChoice{{}, 0, "d is empty, so nothing runs", ""};
  TILEPIPE_ASSIGN_OR_RETURN(const TunablePlans choices, TunablePlans::of(checked.problem));
  TILEPIPE_ASSIGN_OR_RETURN(const TuningChoice choice,
                            choices.tuner.choose(choices.problem_text, device));
  return describe(choices, choice, checked.problem, options);
}

absl::StatusOr<size_t> gemm_workspace_bytes(const GemmArguments& arguments,
                                            const DeviceContext& device,
                                            const GemmOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(CheckedGemm checked, check_on(call_of(arguments, options), device));
  if (checked.shape.empty()) return 0;
  checked.problem.workspace_bytes = kMaxWorkspaceBytes;
  TILEPIPE_ASSIGN_OR_RETURN(const auto ranked, detail::rank_plans(checked.problem));
  return ranked[0].plan.workspace_bytes(checked.problem);
}

absl::StatusOr<std::vector<KernelSpec>> gemm_kernels(const GemmArguments& arguments, int sms,
                                                     const GemmOptions& options,
                                                     bool all_candidates) {
  return gemm_kernels(arguments, "sm_90a", sms, options, all_candidates);
}

absl::StatusOr<std::vector<KernelSpec>> gemm_kernels(const GemmArguments& arguments,
                                                     const std::string& arch, int sms,
                                                     const GemmOptions& options,
                                                     bool all_candidates) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string target, detail::target_of(arch));
  if (sms < 1) return bad_argument("sms is %d; it must be positive", sms);
  TILEPIPE_ASSIGN_OR_RETURN(const CheckedGemm checked,
                            detail::check_call(call_of(arguments, options), target, sms));
  std::vector<KernelSpec> kernels;
  if (checked.shape.empty()) return kernels;
  TILEPIPE_ASSIGN_OR_RETURN(const auto ranked, detail::rank_plans(checked.problem));
  for (const detail::RankedPlan& each : ranked) {
    if (all_candidates ? !is_tuned(each) : each.kernel_rank > 0) break;
    for (const KernelSpec& kernel :
         BoundPlan(checked.problem, each.plan, options.epilogue.custom).kernels()) {
      if (std::ranges::count(kernels, kernel.type, &KernelSpec::type) == 0)
        kernels.push_back(kernel);
    }
  }
  return kernels;
}

size_t tuning_flush_bytes(i64 rows, const DeviceContext& device) {
  constexpr i64 kMaxColdRows = 128;
  constexpr size_t kFlushBytes = size_t{256} << 20;
  return !device.info().simulated && rows <= kMaxColdRows ? kFlushBytes : 0;
}

absl::StatusOr<GemmChoice> tune_gemm(const GemmArguments& arguments, const Stream& stream,
                                     const GemmOptions& options, const TuningOptions& tuning) {
  const DeviceContext& device = stream.device();
  const GemmCall call = call_of(arguments, options);
  TILEPIPE_ASSIGN_OR_RETURN(const CheckedGemm checked, check_on(call, device));
  if (checked.shape.empty()) return explain_gemm(arguments, device, options);
  TILEPIPE_ASSIGN_OR_RETURN(const TunablePlans choices, TunablePlans::of(checked.problem));
  std::vector<BoundPlan> plans;
  plans.reserve(choices.tuner.configs().size());
  for (size_t i = 0; i < choices.tuner.configs().size(); ++i)
    plans.emplace_back(checked.problem, choices.ranked[i].plan, options.epilogue.custom);
  const auto plan_of = [&](const TuningConfig& config) -> const BoundPlan& {
    return plans[choices.tuner.index_of(config)];
  };

  const EpilogueConfig& steps = checked.problem.given.epilogue;
  TuningWork work{.launch = [&](const TuningConfig& config, const Stream& on) -> absl::Status {
                    TILEPIPE_ASSIGN_OR_RETURN(const auto bound,
                                              plan_of(config).bind_call(call, checked, device));
                    return bound.launch(on);
                  },
                  .outputs = {arguments.d.values},
                  .overwrites = !arguments.groups && !steps.c.present && !steps.residual.present,
                  .prepare =
                      [&](const TuningConfig& config) {
                        absl::Status status;
                        for (const KernelSpec& kernel : plan_of(config).kernels())
                          status.Update(kernel.module.kernel(device, kernel.type).status());
                        return status;
                      }};
  if (arguments.d.scales) work.outputs.push_back(*arguments.d.scales);
  // The tensor cores' own FP8 sums keep 14 bits, so their order shows even in f32.
  if (options.fast_accumulation && size_of(arguments.d.values.dtype) > 1) work.tolerance = 0.02;
  TILEPIPE_ASSIGN_OR_RETURN(const TuningChoice choice,
                            choices.tuner.tune(choices.problem_text, work, stream, tuning));
  return describe(choices, choice, checked.problem, options);
}

}  // namespace tilepipe
