// The tilings of Hopper's dense kernels that are worth having, and which of them a problem allows.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include <range/v3/view/cartesian_product.hpp>

#include <tilepipe/ops/gemm/detail/cost.h>
#include <tilepipe/ops/gemm/detail/dense_family.h>
#include <tilepipe/ops/gemm/detail/repack.h>

namespace tilepipe::detail::dense {
namespace {

using ranges::views::cartesian_product;

struct Tile {
  Schedule schedule;
  int m;
  int n;
};

constexpr std::array kTiles{
    Tile{Schedule::kCooperative, 128, 256}, Tile{Schedule::kCooperative, 256, 128},
    Tile{Schedule::kCooperative, 128, 192}, Tile{Schedule::kCooperative, 128, 128},
    Tile{Schedule::kCooperative, 128, 64},  Tile{Schedule::kCooperative, 128, 32},
    Tile{Schedule::kCooperative, 64, 256},  Tile{Schedule::kCooperative, 64, 128},
    Tile{Schedule::kCooperative, 64, 64},   Tile{Schedule::kPingPong, 128, 128}};
constexpr int kWidthStep = 16;
// Each further width is one more kernel to compile, so it must gain at least this.
constexpr double kWorthAWidth = 0.95;
constexpr std::array kClusters{ClusterShape{2, 1}, ClusterShape{1, 2}, ClusterShape{1, 1}};
constexpr std::array kSlices{1, 2, 4, 8, 16, 32};

bool fits_registers(const GemmConfig& c) {
  // Copying threads need registers too, and cannot multicast.
  if (!c.tma_operands) {
    if (c.schedule != Schedule::kCooperative || c.cluster().size() > 1) return false;
    if (gates_to_fp8(c)) return c.tile_m == 64;
    if (c.tile_m * c.tile_n > 128 * 128 &&
        (c.promoted() || !c.tma_output || c.epilogue.has_steps()))
      return false;
  }
  if (!c.promoted()) return true;
  if (c.schedule == Schedule::kPingPong || c.tile_m == 256) return false;
  if (!c.looks_ahead()) return c.tile_n <= 128;
  // A width that cuts through blocks of B's scales has more of them in registers.
  if (c.tile_n % 64 != 0) return c.tile_n <= 160 || (c.tile_n == 176 && !c.epilogue.has_steps());
  // Totals, a partial sum and scales leave the widest tile no register for direct stores, and few
  // for steps beside a gather of scales.
  const EpilogueConfig& steps = c.epilogue;
  const bool crowded = !c.tma_scales && (steps.c.present || steps.residual.present ||
                                         (c.indexes_groups && steps.has_steps()));
  return c.tile_n <= 192 || c.warpgroups() == 1 || (c.tma_output && !crowded);
}

std::optional<GemmPlan> tiled_plan(const GemmProblem& problem, Tile tile, ClusterShape cluster,
                                   int slices) {
  GemmPlan plan{problem.given, slices};
  GemmConfig& c = plan.config;
  c.schedule = tile.schedule;
  c.tile_m = tile.m;
  c.tile_n = tile.n;
  c.cluster_m = cluster.m;
  c.cluster_n = cluster.n;
  if (!slice_in_workspace(problem, plan) || !fits_columns(c) || !fits_registers(c) ||
      (c.schedule == Schedule::kPingPong && c.grouping == Grouping::kDepth))
    return std::nullopt;
  // Small stages pass quickly, so more of them must be in flight.
  const int most = c.tile_m + c.tile_n < 192 ? 12 : 8;
  // Another stage is worth more than a second slab, until there are five.
  c.output_slots = 2;
  c.stages = stages_that_fit(problem, c, most);
  if (GemmConfig lean = c; c.stages < 5) {
    lean.output_slots = 1;
    lean.stages = stages_that_fit(problem, lean, most);
    if (lean.stages > c.stages) c = lean;
  }
  return plan;
}

// Of the other widths, the one that fills the waves best, if it beats the usual ones.
void add_other_width(const GemmProblem& problem, int tile_m, ClusterShape cluster,
                     std::vector<GemmPlan>& plans) {
  std::optional<GemmPlan> best;
  std::array least{HUGE_VAL, HUGE_VAL};  // Of the others, and of the usual ones.
  for (int width = kWidthStep; width <= 256; width += kWidthStep) {
    const bool usual =
        std::ranges::any_of(kTiles, [&](Tile t) { return t.m == tile_m && t.n == width; });
    const auto plan = tiled_plan(problem, {Schedule::kCooperative, tile_m, width}, cluster, 1);
    if (!plan) continue;
    if (!usual && width == problem.pinned.tile_n) return plans.push_back(*plan);
    const double time = hopper_estimate(problem, *plan).cycles;
    if (!usual && time < least[0]) best = plan;
    least[usual ? 1 : 0] = std::min(least[usual ? 1 : 0], time);
  }
  if (best && least[0] < kWorthAWidth * least[1]) plans.push_back(*best);
}

void add_tiled(const GemmProblem& problem, std::vector<GemmPlan>& plans) {
  for (const auto& [tile, cluster, slices] : cartesian_product(kTiles, kClusters, kSlices)) {
    if (const auto plan = tiled_plan(problem, tile, cluster, slices)) plans.push_back(*plan);
  }
  for (const ClusterShape cluster : kClusters) {
    for (const int tile_m : {128, 64}) add_other_width(problem, tile_m, cluster, plans);
  }
}

// Each tiled plan again with its last wave split, where that leaves the helpers anything to do.
void add_split_tails(const GemmProblem& problem, std::vector<GemmPlan>& plans) {
  for (size_t i = 0, count = plans.size(); i < count; ++i) {
    GemmPlan plan = plans[i];
    GemmConfig& c = plan.config;
    const int clusters = problem.sms / c.cluster().size();
    if (!c.can_carry() || !c.tma_operands || clusters == 0) continue;
    const WorkSchedule all =
        WorkSchedule::over(c.work(), static_cast<int>(problem.m), static_cast<int>(problem.n),
                           static_cast<int>(problem.k));
    c.carries = plan.split_tail = true;
    if (TailSplit::of(all.tiles.count(), clusters, all.k_tiles).tiles > 0) plans.push_back(plan);
  }
}

void add_swapped(const GemmProblem& problem, std::vector<GemmPlan>& plans) {
  const GemmConfig& given = problem.given;
  if (!can_swap(given)) return;
  constexpr std::array kWidths{64, 128};
  constexpr std::array kSplits{1, 2, 4};
  constexpr std::array kOneOrTwo{1, 2};
  for (const auto& [width, split, sharers, blocks_per_sm] :
       cartesian_product(kWidths, kSplits, kOneOrTwo, kOneOrTwo)) {
    GemmConfig c = given;
    c.schedule = Schedule::kSwapped;
    c.tile_m = problem.pinned.tile_m > 0 ? problem.pinned.tile_m : token_tile(problem, 8);
    c.tile_n = width;
    c.cluster_m = 1;
    c.cluster_n = sharers;
    c.cluster_k = split;
    c.blocks_per_sm = blocks_per_sm;
    const bool few = c.tile_m <= 32;
    // Many tokens are worth sharing, and leave room for a second block only beside 64 rows.
    if (c.tile_m < 8 || c.tile_m > 128 || !std::has_single_bit(static_cast<u32>(c.tile_m)) ||
        (few ? sharers > 1 : blocks_per_sm > 1 && width > 64) || c.cluster().size() > 4 ||
        (blocks_per_sm > 1 &&
         (problem.limits_sms || (c.tile_m == 128 && c.summing == Summing::kLineScales))))
      continue;
    // Deep stages read longer runs of each row of the weights.
    c.depth = few && width == 64 && blocks_per_sm == 1        ? 4
              : few || (c.tile_m == 64 && blocks_per_sm == 1) ? 2
                                                              : 1;
    c.tma_output =
        given.tma_output && !few && size_of(c.output) == 2 && c.epilogue.gate == Gate::kNone;
    c.ragged_output &= c.tma_output;
    c.output_slots = 1;
    c.stages = stages_that_fit(problem, c, 16);
    if (c.stages < 3 && c.depth > 1) {
      c.depth /= 2;
      c.stages = stages_that_fit(problem, c, 16);
    }
    if (c.stages >= 3) plans.push_back({c});
  }
}

}  // namespace

std::vector<GemmPlan> candidates(const GemmProblem& problem) {
  std::vector<GemmPlan> plans;
  add_tiled(problem, plans);
  add_split_tails(problem, plans);
  add_swapped(problem, plans);
  add_repacked(problem, plans, [](const GemmProblem& repacked) {
    std::vector<GemmPlan> others;
    add_tiled(repacked, others);
    add_swapped(repacked, others);
    return others;
  });
  return plans;
}

}  // namespace tilepipe::detail::dense
