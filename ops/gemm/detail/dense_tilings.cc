// The tilings of Hopper's dense kernels that are worth having, and which of them a problem allows.
#include <algorithm>
#include <array>
#include <bit>

#include <range/v3/view/cartesian_product.hpp>

#include <tilepipe/ops/gemm/detail/dense_family.h>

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
    Tile{Schedule::kCooperative, 128, 64},  Tile{Schedule::kCooperative, 64, 256},
    Tile{Schedule::kCooperative, 64, 128},  Tile{Schedule::kPingPong, 128, 128}};
constexpr std::array kClusters{ClusterShape{2, 1}, ClusterShape{1, 2}, ClusterShape{1, 1}};
constexpr std::array kSlices{1, 2, 4, 8, 16, 32};

// The columns of a tile's output must be whole slabs, and whole blocks of scales.
bool fits_epilogue(const GemmConfig& c) {
  const int cols = c.epilogue.gate == Gate::kNone ? c.tile_n : c.tile_n / 2;
  return cols * size_of(c.output) % 128 == 0 && !(c.halves() && c.tile_n < 128) &&
         !(c.halves() && c.tile_n == 192);
}

bool fits_registers(const GemmConfig& c) {
  const int accumulators =
      c.tile_m * c.tile_n / (c.schedule == Schedule::kPingPong ? 1 : c.warpgroups());
  const bool large = accumulators > 64 * 192;
  // The threads' loads cannot multicast, and need registers that only small tiles spare.
  if (!c.tma_operands) {
    const bool needs_wide = c.epilogue.gate != Gate::kNone && size_of(c.output) == 1;
    return c.schedule == Schedule::kCooperative && c.cluster().size() == 1 &&
           (needs_wide ? c.tile_m == 64 : c.tile_m == 128 && c.tile_n == 128);
  }
  if (!c.promoted()) return true;
  if (c.schedule == Schedule::kPingPong || c.tile_m == 256) return false;
  if (!c.looks_ahead()) return c.tile_n <= 128;
  // Totals, a partial sum and scales leave the widest tile no register for anything but TMA.
  return !large || c.warpgroups() == 1 || (c.tma_scales && c.tma_output);
}

void add_tiled(const GemmProblem& problem, std::vector<GemmPlan>& plans) {
  for (const auto& [tile, cluster, slices] : cartesian_product(kTiles, kClusters, kSlices)) {
    GemmPlan plan{problem.given, slices};
    GemmConfig& c = plan.config;
    c.schedule = tile.schedule;
    c.tile_m = tile.m;
    c.tile_n = tile.n;
    c.cluster_m = cluster.m;
    c.cluster_n = cluster.n;
    if (slices > 1) {
      // Another kernel sums the slices, and it knows no steps.
      if (c.grouping != Grouping::kNone || c.epilogue.has_steps() || !is_float(c.input) ||
          size_of(c.output) < 2 || slices > ceil_div<i64>(problem.k, c.tile_k()))
        continue;
      c.grouping = Grouping::kSlices;
      c.output = DType::kF32;
      c.tma_output = problem.n % 4 == 0;
    }
    if (!fits_epilogue(c) || !fits_registers(c) ||
        (c.schedule == Schedule::kPingPong && c.grouping == Grouping::kDepth))
      continue;
    // Another stage is worth more than a second slab, until there are five.
    c.output_slots = 2;
    c.stages = stages_that_fit(problem, c, 8);
    if (GemmConfig lean = c; c.stages < 5) {
      lean.output_slots = 1;
      lean.stages = stages_that_fit(problem, lean, 8);
      if (lean.stages > c.stages) c = lean;
    }
    plans.push_back(plan);
    plan.zigzag = true;
    if (!c.promoted() && slices == 1 && c.grouping == Grouping::kNone) plans.push_back(plan);
  }
}

// A group's count varies, so its tile has room for twice what is expected.
int token_tile(const GemmProblem& problem) {
  const bool counted = problem.given.work().clips_rows();
  const i64 rows = counted ? std::min(2 * problem.expected_count, problem.m) : problem.m;
  return static_cast<int>(std::bit_ceil(static_cast<u64>(std::clamp<i64>(rows, 8, 128))));
}

void add_swapped(const GemmProblem& problem, std::vector<GemmPlan>& plans) {
  const GemmConfig& given = problem.given;
  if (!given.tma_operands || given.a_transposed || given.halves() || given.epilogue.requantize ||
      given.grouping == Grouping::kDepth)
    return;
  constexpr std::array kWidths{64, 128};
  constexpr std::array kSplits{1, 2, 4};
  constexpr std::array kOneOrTwo{1, 2};
  for (const auto& [width, split, sharers, blocks_per_sm] :
       cartesian_product(kWidths, kSplits, kOneOrTwo, kOneOrTwo)) {
    GemmConfig c = given;
    c.schedule = Schedule::kSwapped;
    c.tile_m = problem.pinned.tile_m > 0 ? problem.pinned.tile_m : token_tile(problem);
    c.tile_n = width;
    c.cluster_m = 1;
    c.cluster_n = sharers;
    c.cluster_k = split;
    c.blocks_per_sm = blocks_per_sm;
    const bool few = c.tile_m <= 32;
    // Many tokens are worth sharing, and few leave the registers for a second block.
    if (c.tile_m < 8 || c.tile_m > 128 || !std::has_single_bit(static_cast<u32>(c.tile_m)) ||
        (few ? sharers : blocks_per_sm) > 1 || c.cluster().size() > 4 ||
        (blocks_per_sm > 1 && problem.limits_sms))
      continue;
    // Deep stages read longer runs of each row of the weights.
    c.depth = few && width == 64 && blocks_per_sm == 1 ? 4 : c.tile_m <= 64 ? 2 : 1;
    c.tma_output =
        given.tma_output && !few && size_of(c.output) == 2 && c.epilogue.gate == Gate::kNone;
    c.output_slots = 1;
    c.stages = stages_that_fit(problem, c, 16);
    if (c.stages >= 3) plans.push_back({c});
  }
}

}  // namespace

std::vector<GemmPlan> candidates(const GemmProblem& problem) {
  std::vector<GemmPlan> plans;
  add_tiled(problem, plans);
  add_swapped(problem, plans);
  return plans;
}

}  // namespace tilepipe::detail::dense
