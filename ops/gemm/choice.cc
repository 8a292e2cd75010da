#include <array>

#include <range/v3/algorithm/stable_sort.hpp>
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/filter.hpp>
#include <range/v3/view/transform.hpp>

#include <tilepipe/ops/gemm/choice.h>
#include <tilepipe/ops/spelling.h>

namespace tilepipe {

std::string name_of(Schedule schedule) {
  constexpr std::array kNames{"cooperative", "ping-pong", "swapped"};
  return schedule <= Schedule::kSwapped ? kNames[static_cast<size_t>(schedule)] : "unknown";
}

std::string to_string(const GemmTiling& t) {
  const auto number = [](int value) { return value == 0 ? "*" : std::to_string(value); };

  return absl::StrFormat(
      "%s %sx%sx%s, %s stages, cluster %sx%s%s%s", t.schedule ? name_of(*t.schedule) : "*",
      number(t.tile_m), number(t.tile_n), number(t.tile_k), number(t.stages), number(t.cluster_m),
      number(t.cluster_n), t.split_k == 0 || t.split_k == 1 ? "" : ", K in " + number(t.split_k),
      t.zigzag.value_or(false) ? ", zigzag" : "");
}

namespace detail {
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

// Those that the problem fixes.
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

}  // namespace

bool allows(const GemmTiling& pinned, const GemmTiling& t) {
  const auto agree = [](int wanted, int value) { return wanted == 0 || wanted == value; };
  return (!pinned.schedule || pinned.schedule == t.schedule) && agree(pinned.tile_m, t.tile_m) &&
         agree(pinned.tile_n, t.tile_n) && agree(pinned.tile_k, t.tile_k) &&
         agree(pinned.stages, t.stages) && agree(pinned.cluster_m, t.cluster_m) &&
         agree(pinned.cluster_n, t.cluster_n) && agree(pinned.split_k, t.split_k) &&
         (!pinned.zigzag || pinned.zigzag == t.zigzag);
}

absl::StatusOr<std::vector<RankedPlan>> rank_plans(const GemmProblem& problem) {
  const std::vector<GemmPlan> plans = gemm_candidates(problem);
  auto ranked = plans | ranges::views::filter([&](const GemmPlan& plan) {
                  return allows(problem.pinned, plan.tiling());
                }) |
                ranges::views::transform([&](const GemmPlan& plan) {
                  return RankedPlan{plan, estimate(plan, problem)};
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
  if (!given.tma_output) reason += "; TMA cannot address d";
  if (problem.one_order) reason += "; the sums must run straight along K";
  if (problem.deterministic) reason += "; deterministic mode allows one order of summation";
  if (problem.pinned != GemmTiling{}) reason += "; the options narrow the tiling";
  return reason;
}

std::string text_of(const GemmProblem& p) {
  const std::string groups = p.given.grouping == Grouping::kNone
                                 ? ""
                                 : absl::StrFormat(" groups=%d of %d", p.groups, p.expected_count);
  return absl::StrFormat("m=%d n=%d k=%d%s sms=%d %s", p.m, p.n, p.k, groups, p.sms,
                         given_members(p.given).text());
}

const char* gemm_header(const GemmConfig& config) {
  if (config.swapped()) return "ops/gemm/swapped_kernel.h";
  if (config.schedule == Schedule::kPingPong) return "ops/gemm/ping_pong_kernel.h";
  return config.looks_ahead() ? "ops/gemm/block_scaled_kernel.h" : "ops/gemm/dense_kernel.h";
}

std::string spelling_of(const GemmConfig& c) {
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
  return "GemmConfig" + members.text();
}

std::string gemm_kernel_type(const GemmConfig& c, const std::string& custom_type) {
  constexpr std::array kKernels{"DenseGemm", "PingPongGemm", "SwappedGemm"};
  return absl::StrCat(
      c.looks_ahead() ? "BlockScaledGemm" : kKernels[static_cast<size_t>(c.schedule)], "<",
      spelling_of(c), custom_type.empty() ? "" : ", ", custom_type, ">");
}

}  // namespace detail
}  // namespace tilepipe
