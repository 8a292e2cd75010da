#include <array>
#include <utility>

#include <range/v3/algorithm/stable_sort.hpp>
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/filter.hpp>
#include <range/v3/view/transform.hpp>

#include <tilepipe/ops/detail/spelling.h>
#include <tilepipe/ops/gemm/detail/plan.h>
#include <tilepipe/ops/gemm/detail/repack.h>
#include <tilepipe/ops/gemm/detail/settings.h>

namespace tilepipe::detail {
namespace {

constexpr int kLeastStages = 3;

absl::Status nothing_fits(const GemmProblem& problem) {
  if (problem.pinned == GemmTiling{}) {
    return absl::UnimplementedError(
        "no kernel gates into an 8-bit d with these operands: that needs FP8 operands that TMA can "
        "address, with 128x128 blocks or none, and no groups along K");
  }
  return bad_argument(
      "the tiling is '%s', which no kernel has here%s; explain_gemm lists those that there are",
      to_string(problem.pinned),
      problem.one_order && (problem.pinned.split_k > 1 || problem.pinned.zigzag == true)
          ? ", since batch invariance and gpu-to-gpu determinism rule out a split of K and a zigzag"
          : ", given the types, the strides, the SMs and the workspace");
}

// The members of a config that the problem fixes.
Members given_members(const GemmConfig& c) {
  constexpr std::array kSummings{"kTensorCores", "kPromoted", "kBlockScales", "kLineScales"};
  Members members;
  members.add("input", spelling_of(c.input));
  if (c.input_b != c.input) members.add("input_b", spelling_of(c.input_b));
  members.add("output", spelling_of(c.output));
  if (c.summing != GemmConfig{.input = c.input}.summing)
    members.add_enum("summing", "Summing", kSummings, c.summing);
  if (c.grouping != Grouping::kNone) members.add("grouping", spelling_of(c.grouping));
  members.add_flag("a_transposed", c.a_transposed);
  members.add_flag("b_transposed", c.b_transposed);
  members.add_flag("tma_operands", c.tma_operands, true);
  members.add_flag("tma_scales", c.tma_scales, true);
  members.add_flag("tma_output", c.tma_output, true);
  if (c.epilogue.has_steps()) members.add("epilogue", spelling_of(c.epilogue));
  return members;
}

// Designated initialisers must come in the order of the members.
void add_later_members(const GemmConfig& c, Members& members) {
  constexpr std::array kCopied{"", "kA", "kB"};
  members.add_enum("copied", "Copied", kCopied, c.copied);
  members.add_flag("ragged_output", c.ragged_output);
  members.add_flag("indexes_groups", c.indexes_groups);
  members.add_flag("windows", c.windows);
  members.add_flag("carries", c.carries);
  members.add_flag("paired", c.paired);
  members.add_flag("steals", c.steals);
  members.add_flag("power_of_two_scales", c.power_of_two_scales);
  members.add_flag("spreads_fp4", c.spreads_fp4);
}

std::string config_text(const GemmConfig& c) {
  constexpr std::array kSchedules{"", "kPingPong", "kSwapped"};
  Members members = given_members(c);
  members.add_enum("schedule", "Schedule", kSchedules, c.schedule);
  members.add_number("tile_m", c.tile_m);
  members.add_number("tile_n", c.tile_n);
  members.add_number("depth", c.depth, 1);
  members.add_number("stages", c.stages);
  members.add_number("cluster_m", c.cluster_m);
  members.add_number("cluster_n", c.cluster_n, 1);
  members.add_number("cluster_k", c.cluster_k, 1);
  members.add_number("output_slots", c.output_slots, 2);
  members.add_number("blocks_per_sm", c.blocks_per_sm, 1);
  members.add_number("scale_block", c.scale_block);
  members.add_number("stage_k", c.stage_k);
  add_later_members(c, members);
  return "GemmConfig" + members.text();
}

// In deterministic mode, a table may choose only among plans that sum in the order of the first.
bool sums_alike(const GemmTiling& a, const GemmTiling& b) {
  return a.split_k == b.split_k && (a.split_k == 1 || a.tile_k == b.tile_k);
}

bool can_run(const GemmProblem& problem, const GemmPlan& plan) {
  return plan.config.cluster().size() <= problem.sms &&
         plan.workspace_bytes(problem) <= problem.workspace_bytes &&
         !(problem.one_order && plan.tiling().split_k > 1);
}

std::vector<RankedPlan> rank(const GemmProblem& problem, const std::vector<GemmPlan>& plans) {
  auto kernels =
      plans | ranges::views::filter([&](const GemmPlan& plan) { return can_run(problem, plan); }) |
      ranges::views::transform([&](const GemmPlan& plan) {
        return RankedPlan{plan, problem.family->estimate(problem, plan)};
      }) |
      ranges::to_vector;
  ranges::stable_sort(kernels, {},
                      [](const RankedPlan& each) { return each.estimate.microseconds(); });
  std::vector<RankedPlan> ranked;
  for (const RankedPlan& kernel : kernels) {
    if (problem.deterministic && !ranked.empty() &&
        !sums_alike(kernel.plan.tiling(), ranked[0].plan.tiling()))
      continue;
    const int place = ranked.empty() ? 0 : ranked.back().kernel_rank + 1;
    for (const GemmPlan& plan : with_settings(problem, kernel.plan, kernel.estimate)) {
      if (allows(problem.pinned, plan.tiling())) ranked.push_back({plan, kernel.estimate, place});
    }
  }
  return ranked;
}

// For a number of stages that no candidate has: the plans with room for them, if need be without
// the shared memory of ragged stores and of an index of groups.
std::vector<GemmPlan> with_pinned_stages(GemmProblem problem) {
  const int stages = std::exchange(problem.pinned.stages, 0);
  std::vector<GemmPlan> plans = problem.family->candidates(problem);
  GemmConfig& given = problem.given;
  if (given.ragged_output || given.indexes_groups) {
    given.tma_output &= !given.ragged_output;
    given.ragged_output = given.indexes_groups = false;
    std::ranges::copy_if(problem.family->candidates(problem), std::back_inserter(plans),
                         [&](const GemmPlan& plan) { return plan.config.stages == stages; });
  }
  for (GemmPlan& plan : plans) plan.config.stages = std::min(plan.config.stages, stages);
  return plans;
}

}  // namespace

GemmTiling GemmPlan::tiling() const {
  const GemmConfig& c = config;
  return {c.schedule, c.tile_m,        c.tile_n,    c.tile_k(),
          c.stages,   c.cluster_m,     c.cluster_n, c.cluster_k * slices,
          zigzag,     c.blocks_per_sm, split_tail,  repack.has_value(),
          band_rows,  evict_weights,   lead,        c.steals ? std::optional(true) : std::nullopt};
}

Workspace GemmPlan::workspace(const GemmProblem& problem) const {
  const GemmConfig& c = config;
  const auto floats = [](i64 rows, i64 cols) {
    return repacked_bytes(1, 1, rows * cols, DType::kF32, false);
  };
  Workspace parts;
  if (slices > 1) parts.sums = floats(slices * problem.m, round_up<i64>(problem.n, 4));
  if (split_tail) {
    parts.sums = floats(i64{problem.sms} * c.tile_m, c.tile_n);
    parts.flags = floats(problem.sms, CarriedSums::kFlagsPerSlot);
  }
  if (!repack) return parts;
  if (c.carries) {
    parts.sums = floats(round_up<i64>(repack->rows, i64{c.tile_m} * c.cluster_m),
                        round_up<i64>(repack->cols, i64{c.tile_n} * c.cluster_n));
  }
  if (!problem.given.tma_a())
    parts.a =
        repacked_bytes(problem.a.matrices, repack->rows, repack->depth, c.input, c.a_transposed);
  if (!problem.given.tma_b())
    parts.b =
        repacked_bytes(problem.b.matrices, repack->cols, repack->depth, c.input, c.b_transposed);
  return parts;
}

size_t GemmPlan::workspace_bytes(const GemmProblem& problem) const {
  const auto [sums, flags, a, b] = workspace(problem);
  return sums + flags + a + b;
}

absl::StatusOr<std::vector<RankedPlan>> rank_plans(const GemmProblem& problem) {
  std::vector<RankedPlan> ranked = rank(problem, problem.family->candidates(problem));
  if (ranked.empty() && problem.pinned.stages >= kLeastStages)
    ranked = rank(problem, with_pinned_stages(problem));
  if (ranked.empty()) return nothing_fits(problem);
  return ranked;
}

std::string what_narrows(const GemmProblem& problem, const GemmPlan& plan) {
  std::string reason;
  const GemmConfig& given = problem.given;
  if (!given.tma_operands) {
    constexpr std::array kCopied{"a or b", "a", "b"};
    absl::StrAppend(
        &reason, "; TMA cannot address ", kCopied[static_cast<size_t>(given.copied)],
        plan.repack ? ", which is repacked in the workspace" : ", which threads load more slowly");
    if (problem.family->repacks && problem.workspace_bytes == 0)
      reason += "; there is no workspace to repack it in";
  }
  if (!given.tma_scales) reason += "; TMA cannot address the scales";
  if (problem.family->notes != nullptr) reason += problem.family->notes(problem);
  if (!given.tma_output || given.ragged_output) reason += "; TMA cannot address d";
  if (problem.one_order) reason += "; the sums must run straight along K";
  if (problem.deterministic) reason += "; deterministic mode allows one order of summation";
  if (problem.pinned != GemmTiling{}) reason += "; the options narrow the tiling";
  return reason;
}

std::string text_of(const GemmProblem& p) {
  std::string text = absl::StrFormat("m=%d n=%d k=%d", p.m, p.n, p.k);
  if (p.given.grouping != Grouping::kNone)
    absl::StrAppendFormat(&text, " groups=%d of %d", p.groups, p.expected_count);
  Members members = given_members(p.given);
  add_later_members(p.given, members);
  absl::StrAppendFormat(&text, " sms=%d %s", p.sms, members.text());
  if (!p.given.tma_operands)
    absl::StrAppend(&text, " orders=", static_cast<int>(p.a.order), static_cast<int>(p.b.order));
  if (p.given.scale_block > 0) absl::StrAppend(&text, " scale_block=", p.given.scale_block);
  if (p.given.swapped()) text += " swapped";
  const std::string arguments = p.family->kernel(p, p.given).arguments;
  return arguments.empty() ? text : text + " " + arguments;
}

KernelSpec kernel_of(const GemmProblem& problem, const GemmConfig& config,
                     const std::optional<CustomStep>& custom) {
  const auto [header, type, arguments] = problem.family->kernel(problem, config);
  // With slices of K, the kernel that sums them takes the steps.
  const bool has_custom = custom && config.epilogue.custom;
  return {fused_module(header, has_custom ? custom : std::nullopt),
          absl::StrCat(type, "<", config_text(config), arguments.empty() ? "" : ", ", arguments,
                       has_custom ? ", " + custom->type : "", ">")};
}

}  // namespace tilepipe::detail
