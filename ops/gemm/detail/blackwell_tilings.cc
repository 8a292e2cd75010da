// The tilings of SM100's and SM120's kernels, and which of them a problem allows.
#include <algorithm>
#include <array>
#include <bit>

#include <range/v3/view/cartesian_product.hpp>

#include <tilepipe/ops/gemm/detail/blackwell_family.h>
#include <tilepipe/ops/gemm/detail/repack.h>
#include <tilepipe/pipeline/sm90/micro_weights.h>

namespace tilepipe::detail::blackwell {
namespace {

using ranges::views::cartesian_product;

struct Tile {
  Schedule schedule;
  int m;
  int n;
  ClusterShape cluster = {};
};

// A cluster of 2 x 1 is a pair, and one of 2 x 2 is two pairs that multicast A.
constexpr std::array kSm100Tiles{
    Tile{Schedule::kCooperative, 128, 256, {2, 1}}, Tile{Schedule::kCooperative, 128, 256, {2, 2}},
    Tile{Schedule::kCooperative, 128, 192, {2, 1}}, Tile{Schedule::kCooperative, 128, 128, {2, 1}},
    Tile{Schedule::kCooperative, 128, 64, {2, 1}},  Tile{Schedule::kCooperative, 128, 256},
    Tile{Schedule::kCooperative, 128, 128},         Tile{Schedule::kCooperative, 128, 64},
    Tile{Schedule::kCooperative, 128, 32}};
constexpr std::array kSm120Tiles{
    Tile{Schedule::kPingPong, 128, 128},  Tile{Schedule::kCooperative, 128, 128},
    Tile{Schedule::kPingPong, 64, 128},   Tile{Schedule::kCooperative, 128, 64},
    Tile{Schedule::kCooperative, 64, 64}, Tile{Schedule::kCooperative, 64, 256}};
constexpr std::array kSlices{1, 4, 16};
constexpr std::array kSplits{1, 2, 4};
constexpr std::array kOneOrTwo{1, 2};
constexpr std::array kFalseThenTrue{false, true};
constexpr int kFewTokens = 32;
constexpr int kMostStages = 12;

bool is_sm100(const GemmProblem& problem) { return problem.family->is_on("sm_100a"); }
bool promotes(const GemmConfig& c) { return c.scaled() && !c.power_of_two_scales; }
bool threads_copy(const GemmConfig& c) {
  return !c.tma_operands || (c.scale_block > 0 && !c.tma_scales);
}

int stages_of(const GemmProblem& problem, const GemmConfig& c) {
  // The other links' barriers are padded to the tiles' alignment.
  constexpr int kLinkBytes = 1024;
  if (!is_sm100(problem))
    return stages_that_fit(problem, c, kMostStages, kSm120SmemBytes - (c.steals ? kLinkBytes : 0));
  // Each stage has columns of tensor memory for its scales, or for its unpacked weights.
  const int cols = c.swapped() ? c.tile_m : c.tile_n;
  const int atoms = 1 + ceil_div(cols, kScaleAtomRows);
  const int narrowed_bytes = c.power_of_two_scales ? atoms * kScaleAtomBytes : 0;
  const int columns = problem.family->unpacks ? kWeightStageCols / 2
                      : c.scale_block > 0     ? atoms * c.tile_k() / c.scale_block
                                              : narrowed_bytes / kTmemLanes;
  const int room = (kTmemColumns / c.blocks_per_sm - cols) / std::max(columns, 1);
  return stages_that_fit(problem, c, std::min(room, kMostStages), kMaxSmemBytes - 2 * kLinkBytes,
                         narrowed_bytes);
}

// Takes the deepest stage, of at most `bytes` of each row, of which the ring holds `wanted`.
void choose_ring(const GemmProblem& problem, GemmConfig& c, int bytes, int wanted) {
  const bool packed = c.input == DType::kE2m1 && c.input_b == c.input;
  // f32 scales and unpacked weights come 128 to a stage, and MX scales in words of 128.
  const bool fixed = c.scaled() || problem.family->unpacks;
  const int least = fixed || c.scale_block > 0 ? kScaleBlock : 64 / size_of(c.input);
  for (c.stage_k = fixed ? least : bytes * (packed ? 2 : 1) / size_of(c.input);; c.stage_k /= 2) {
    c.stages = stages_of(problem, c);
    if (c.stages >= wanted || c.stage_k == least) return;
  }
}

bool fits_sm100(const GemmConfig& c) {
  // Scales come in atoms or blocks of 128 rows, and promotion keeps its own in registers.
  if (c.scale_block > 0 && c.tile_n % kScaleAtomRows != 0) return false;
  if (c.scaled() && c.tile_n == 192) return false;
  if (promotes(c) && c.summing == Summing::kLineScales && c.tile_n > 128) return false;
  return c.cluster_n == 1 || (!threads_copy(c) && !(c.spreads_fp4 && c.input == DType::kE2m1));
}

bool fits_sm120(const GemmConfig& c) {
  // Only a gate into FP8 needs a warp to hold 256 columns.
  if (c.tile_n == 256)
    return gates_to_fp8(c) && !(promotes(c) && c.summing == Summing::kLineScales);
  if (c.schedule != Schedule::kPingPong) return true;
  // A team's sums of 128 x 128 leave no registers for a second set, or for threads that copy.
  return c.grouping != Grouping::kDepth && (c.tile_m == 64 || !(promotes(c) || threads_copy(c)));
}

std::vector<GemmPlan> tiled_plans(const GemmProblem& problem) {
  const bool sm100 = is_sm100(problem);
  const std::span<const Tile> tiles = sm100 ? std::span<const Tile>(kSm100Tiles) : kSm120Tiles;
  std::vector<GemmPlan> plans;
  for (const auto& [steals, slices, tile] : cartesian_product(kFalseThenTrue, kSlices, tiles)) {
    GemmPlan plan{problem.given, slices};
    GemmConfig& c = plan.config;
    c.schedule = tile.schedule;
    c.tile_m = tile.m;
    c.tile_n = tile.n;
    c.cluster_m = tile.cluster.m;
    c.cluster_n = tile.cluster.n;
    c.paired = c.cluster_m == 2;
    c.steals = steals;
    if (c.scale_block > 0 && c.halves()) c.tma_scales &= c.tile_n == 2 * kScaleAtomRows;
    if (!slice_in_workspace(problem, plan) || !fits_columns(c) ||
        !(sm100 ? fits_sm100(c) : fits_sm120(c)))
      continue;
    c.output_slots = 1;
    choose_ring(problem, c, 128, 3);
    // A grid that steals spreads over all the SMs, and has nothing to steal in a single wave.
    if (steals &&
        (problem.limits_sms || slices > 1 ||
         (problem.pinned.steal_work != true && problem.family->estimate(problem, plan).waves == 1)))
      continue;
    // A second slab, where it costs no stage that matters.
    GemmConfig roomy = c;
    roomy.output_slots = 2;
    roomy.stages = stages_of(problem, roomy);
    if (roomy.stages >= std::min(c.stages, 6)) c = roomy;
    if (c.stages >= 2) plans.push_back(plan);
  }
  return plans;
}

bool is_worth_swapping(const GemmProblem& problem, const GemmConfig& c) {
  const bool unpacks = problem.family->unpacks;
  // Experts bring enough tiles of their own, and a cluster of eight whole SMs would leave many
  // over.
  if ((c.cluster_k > 1 && c.work().clips_rows()) ||
      (c.blocks_per_sm == 1 && c.cluster().size() > 4))
    return false;
  if (c.blocks_per_sm > 1 && (c.tile_m > kFewTokens || problem.limits_sms || threads_copy(c)))
    return false;
  if (!is_sm100(problem)) {
    // The largest tile leaves no registers for a gate.
    if (c.tile_m * c.tile_n == 128 * 256 && c.epilogue.gate != Gate::kNone) return false;
    // Its warps each load all the tokens, so with many only unpacking is worth a swap.
    return c.cluster_n == 1 && (c.blocks_per_sm == 1 || c.tile_n == 64) &&
           (unpacks ? c.tile_n < 256 || (c.tile_m > kFewTokens && !threads_copy(c))
                    : c.tile_m < 128 && c.tile_n < 256);
  }
  // An MMA takes an atom's scales from its first row on.
  const bool starts_atoms =
      c.tile_m == kScaleAtomRows || (problem.m <= c.tile_m && c.grouping != Grouping::kRows);
  if (c.tile_n != kTmemLanes || (c.scale_block > 0 && c.tma_scales && !starts_atoms)) return false;
  // Blocks that unpack are no pair, and multicast the tokens once those outweigh the weights.
  return c.cluster_n == 1 || !unpacks || (c.tile_m > kFewTokens && !threads_copy(c));
}

std::vector<GemmPlan> swapped_plans(const GemmProblem& problem) {
  constexpr std::array kWidths{128, 64, 256};
  constexpr std::array kPairFirst{2, 1};
  const bool unpacks = problem.family->unpacks;
  const int tokens = problem.pinned.tile_m > 0 ? problem.pinned.tile_m : token_tile(problem, 16);
  std::vector<GemmPlan> plans;
  if ((!unpacks && !can_swap(problem.given)) || tokens < 16 || tokens > 128 ||
      !std::has_single_bit(static_cast<u32>(tokens)))
    return plans;
  for (const auto& [width, sharers, split, blocks_per_sm] :
       cartesian_product(kWidths, kPairFirst, kSplits, kOneOrTwo)) {
    GemmConfig c = problem.given;
    c.schedule = Schedule::kSwapped;
    c.tile_m = tokens;
    c.tile_n = width;
    c.cluster_m = 1;
    c.cluster_n = sharers;
    c.cluster_k = split;
    c.blocks_per_sm = blocks_per_sm;
    c.paired = sharers == 2 && !unpacks;
    if (unpacks) c.tma_operands = problem.unpacking.only_tma();
    // Packed, twice as much of the weights is in flight.
    c.spreads_fp4 &= is_sm100(problem);
    c.tma_output &= tokens > kFewTokens && size_of(c.output) == 2 && c.epilogue.gate == Gate::kNone;
    c.ragged_output &= c.tma_output;
    c.output_slots = 1;
    if (!is_worth_swapping(problem, c)) continue;
    // Deep stages read longer runs of each row of the weights.
    choose_ring(problem, c, tokens <= kFewTokens ? 256 : 128, 4);
    if (c.stages >= 2) plans.push_back({c});
  }
  return plans;
}

std::vector<GemmPlan> direct_plans(const GemmProblem& problem) {
  std::vector<GemmPlan> plans = swapped_plans(problem);
  if (!problem.family->unpacks)
    std::ranges::copy(tiled_plans(problem), std::inserter(plans, plans.begin()));
  return plans;
}

// Threads copy both operands as they copy any, and store D. So a few precompiled kernels serve
// every storage order.
void add_general_plan(const GemmProblem& problem, std::vector<GemmPlan>& plans) {
  GemmProblem general = problem;
  GemmConfig& c = general.given;
  c.tma_operands &= !c.a_transposed && !c.b_transposed;
  c.a_transposed = c.b_transposed = false;
  c.copied = Copied::kBoth;
  c.tma_output &= !c.ragged_output;
  c.ragged_output = false;
  if (c == problem.given) return;
  std::ranges::copy_if(tiled_plans(general), std::back_inserter(plans), [](const GemmPlan& plan) {
    return allows(kGeneralBlackwellTiling, plan.tiling());
  });
}

}  // namespace
}  // namespace tilepipe::detail::blackwell

std::vector<tilepipe::detail::GemmPlan> tilepipe::detail::blackwell_candidates(
    const GemmProblem& problem) {
  std::vector<GemmPlan> plans = blackwell::direct_plans(problem);
  if (problem.family->repacks) blackwell::add_general_plan(problem, plans);
  add_repacked(problem, plans, blackwell::direct_plans);
  return plans;
}
