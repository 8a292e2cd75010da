#include <array>

#include <range/v3/algorithm/stable_sort.hpp>
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/filter.hpp>
#include <range/v3/view/transform.hpp>

#include <tilepipe/ops/detail/spelling.h>
#include <tilepipe/ops/gemm/detail/plan.h>

namespace tilepipe::detail {
namespace {

absl::Status nothing_fits(const GemmProblem& problem) {
  if (problem.pinned == GemmTiling{}) {
    return absl::UnimplementedError(
        "no kernel gates into an 8-bit d with these operands: that needs FP8 operands that TMA can "
        "address, with 128x128 blocks or none, and no groups along K");
  }
  return bad_argument(
      "the tiling is '%s', which no kernel has here%s; explain_gemm lists those that there are",
      to_string(problem.pinned),
      problem.one_order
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
  return "GemmConfig" + members.text();
}

// Whether `t` has all that `pinned` sets.
bool allows(const GemmTiling& pinned, const GemmTiling& t) {
  const auto agree = [](int wanted, int value) { return wanted == 0 || wanted == value; };
  return (!pinned.schedule || pinned.schedule == t.schedule) && agree(pinned.tile_m, t.tile_m) &&
         agree(pinned.tile_n, t.tile_n) && agree(pinned.tile_k, t.tile_k) &&
         agree(pinned.stages, t.stages) && agree(pinned.cluster_m, t.cluster_m) &&
         agree(pinned.cluster_n, t.cluster_n) && agree(pinned.split_k, t.split_k) &&
         (!pinned.zigzag || pinned.zigzag == t.zigzag);
}

bool can_run(const GemmProblem& problem, const GemmPlan& plan) {
  // The order of a zigzag depends on the tile, which a deterministic call may not rely on.
  return plan.config.cluster().size() <= problem.sms &&
         plan.workspace_bytes(problem) <= problem.workspace_bytes &&
         !(problem.one_order && plan.tiling().split_k > 1) &&
         !((problem.one_order || problem.deterministic) && plan.zigzag) &&
         allows(problem.pinned, plan.tiling());
}

}  // namespace

GemmTiling GemmPlan::tiling() const {
  const GemmConfig& c = config;
  return {c.schedule,           c.tile_m, c.tile_n, c.tile_k(), c.stages, c.cluster_m, c.cluster_n,
          c.cluster_k * slices, zigzag};
}

size_t GemmPlan::workspace_bytes(const GemmProblem& problem) const {
  return slices == 1 ? 0 : static_cast<size_t>(slices * problem.m * problem.n) * sizeof(float);
}

absl::StatusOr<std::vector<RankedPlan>> rank_plans(const GemmProblem& problem) {
  const std::vector<GemmPlan> plans = problem.family->candidates(problem);
  auto ranked =
      plans | ranges::views::filter([&](const GemmPlan& plan) { return can_run(problem, plan); }) |
      ranges::views::transform([&](const GemmPlan& plan) {
        return RankedPlan{plan, problem.family->estimate(problem, plan)};
      }) |
      ranges::to_vector;
  if (ranked.empty()) return nothing_fits(problem);
  ranges::stable_sort(ranked, {}, [](const RankedPlan& each) { return each.estimate.cycles; });
  if (problem.deterministic) {
    // A table may then choose only among those that sum in the order of the first.
    const GemmTiling first = ranked[0].plan.tiling();
    std::erase_if(ranked, [&](const RankedPlan& each) {
      const GemmTiling other = each.plan.tiling();
      return other.split_k != first.split_k || (first.split_k > 1 && other.tile_k != first.tile_k);
    });
  }
  return ranked;
}

std::string what_narrows(const GemmProblem& problem) {
  std::string reason;
  const GemmConfig& given = problem.given;
  if (!given.tma_operands)
    reason += "; TMA cannot address a or b, so threads load them, which is much slower";
  if (given.tma_operands && !given.tma_scales) reason += "; TMA cannot address the scales";
  if (problem.family->notes != nullptr) reason += problem.family->notes(problem);
  if (!given.tma_output) reason += "; TMA cannot address d";
  if (problem.one_order) reason += "; the sums must run straight along K";
  if (problem.deterministic) reason += "; deterministic mode allows one order of summation";
  if (problem.pinned != GemmTiling{}) reason += "; the options narrow the tiling";
  return reason;
}

std::string text_of(const GemmProblem& p) {
  std::string text = absl::StrFormat("m=%d n=%d k=%d", p.m, p.n, p.k);
  if (p.given.grouping != Grouping::kNone)
    absl::StrAppendFormat(&text, " groups=%d of %d", p.groups, p.expected_count);
  absl::StrAppendFormat(&text, " sms=%d %s", p.sms, given_members(p.given).text());
  if (p.given.scale_block > 0) absl::StrAppend(&text, " scale_block=", p.given.scale_block);
  if (p.given.swapped()) text += " swapped";
  const std::string arguments = p.family->kernel(p, p.given).arguments;
  return arguments.empty() ? text : text + " " + arguments;
}

KernelSpec kernel_of(const GemmProblem& problem, const GemmConfig& config,
                     const std::optional<CustomStep>& custom) {
  const auto [header, type, arguments] = problem.family->kernel(problem, config);
  return {fused_module(header, custom),
          absl::StrCat(type, "<", config_text(config), arguments.empty() ? "" : ", ", arguments,
                       custom ? ", " + custom->type : "", ">")};
}

}  // namespace tilepipe::detail
