#include <algorithm>

#include <tilepipe/ops/gemm/detail/unpacking_tilings.h>
#include <tilepipe/pipeline/sm90/micro_weights.h>

namespace tilepipe::detail::unpacking {
namespace {

struct Tile {
  int least_tokens;  // It is offered with each power of two from these to those.
  int most_tokens;
  int rows;
  int most_splits;
  int sharers = 1;  // The blocks that multicast the tokens.
};

// Tokens are worth sharing once they outweigh the weights in a stage. A tile of 256 rows reads less
// from L2 than a dense tile with multicast, and so needs no cluster.
constexpr std::array kTiles{Tile{8, 32, 64, 4},        Tile{8, 64, 128, 4},
                            Tile{64, 128, 64, 2},      Tile{128, 128, 128, 2},
                            Tile{64, 64, 128, 4, 2},   Tile{128, 128, 64, 2, 2},
                            Tile{128, 128, 128, 2, 2}, Tile{64, 128, 256, 1}};
constexpr int kLeastTokens = 8;
constexpr int kFewTokens = 32;
constexpr int kMostTokens = 128;

// Whether a thread's sums fit beside the unpacking in the registers that two blocks leave it.
bool fits_twice(const GemmConfig& c) {
  if (!c.tma_operands) return c.tile_n == 64 && c.tile_m <= 64;
  return c.tile_m * c.tile_n <= 64 * 128;
}

GemmConfig config_of(const GemmProblem& problem, int tokens, const Tile& tile, int split,
                     int blocks_per_sm) {
  GemmConfig c = problem.given;
  c.tma_operands = problem.unpacking.only_tma();
  // A second block needs the room of the slabs for its stages.
  c.tma_output = c.tma_output && tokens > kFewTokens && blocks_per_sm == 1 &&
                 size_of(c.output) == 2 && c.epilogue.gate == Gate::kNone;
  c.schedule = Schedule::kSwapped;
  c.tile_m = tokens;
  c.tile_n = tile.rows;
  c.depth = kWeightStageCols * 2 / 128;
  c.cluster_m = 1;
  c.cluster_n = tile.sharers;
  c.cluster_k = split;
  c.output_slots = 1;
  c.blocks_per_sm = blocks_per_sm;
  c.stages = stages_that_fit(problem, c, 12);
  return c;
}

bool is_worth_having(const GemmProblem& problem, const GemmConfig& c) {
  if (c.cluster_n > 1 && !c.tma_operands) return false;
  // A cluster of eight whole SMs would leave much of a card over.
  if (c.blocks_per_sm == 1) return c.cluster().size() <= 4;
  // The partial sums of 128 tokens take a third stage's room. That tiling is kept with two, since
  // its raw kernel was the fastest on an H100 for large weights.
  const int least_stages = c.tile_m == kMostTokens && c.cluster().size() == 4 ? 2 : 3;
  return !problem.limits_sms && fits_twice(c) && c.stages >= least_stages;
}

std::vector<GemmPlan> plans_with(const GemmProblem& problem, int tokens) {
  std::vector<GemmPlan> plans;
  for (const Tile& tile : kTiles) {
    if (tokens < tile.least_tokens || tokens > tile.most_tokens) continue;
    // Experts bring enough tiles of their own.
    const int most_splits = problem.given.work().clips_rows() ? 1 : tile.most_splits;
    for (int split = 1; split <= most_splits; split *= 2) {
      // A second block hides the first one's waits, and lets the next launch start beside this one.
      for (const int blocks_per_sm : {2, 1}) {
        const GemmConfig c = config_of(problem, tokens, tile, split, blocks_per_sm);
        if (is_worth_having(problem, c)) plans.push_back({c});
      }
    }
  }
  return plans;
}

}  // namespace

absl::Status check_swapped(const GemmCall& call) {
  if (call.options.epilogue.gate == Gate::kHalves) {
    return absl::UnimplementedError(absl::StrFormat(
        "the gate is kHalves; %s weights that are unpacked need kInterleaved, with the "
        "gates in even rows",
        name_of(call.b.format())));
  }
  if (call.groups != nullptr && call.groups->layout == Groups::Layout::kAlongK) {
    return absl::UnimplementedError(
        "the groups are kAlongK; weights that are unpacked need kContiguous or kMasked");
  }
  return check_wide_output(call);
}

void describe_swapped(DType type, GemmProblem& problem) {
  problem.constant_weights &= problem.unpacking.only_tma();
  GemmConfig& c = problem.given;
  c.input = c.input_b = type;
  // The swapped epilogue never loads two columns at once, so one kernel serves any strides.
  c.epilogue.paired = true;
}

std::vector<GemmPlan> candidates(const GemmProblem& problem) {
  std::vector<GemmPlan> plans = plans_with(problem, token_tile(problem, kLeastTokens));
  const auto is_wanted = [&](const GemmPlan& plan) {
    return allows(kernel_in(problem.pinned), plan.tiling());
  };
  if (std::ranges::any_of(plans, is_wanted)) return plans;
  // What the options ask for may come only with another tile of tokens.
  plans.clear();
  for (int tokens = kLeastTokens; tokens <= kMostTokens; tokens *= 2)
    std::ranges::copy(plans_with(problem, tokens), std::back_inserter(plans));
  return plans;
}

void add_ways(const UnpackingConfig& config, Members& members) {
  members.add_flag("tma_values", config.tma_values, true);
  members.add_flag("tma_scales", config.tma_scales, true);
  members.add_flag("tma_tokens", config.tma_tokens, true);
}

std::string slow_ways(const UnpackingConfig& config) {
  const auto by_threads = [](bool by_tma, const char* what) {
    return by_tma ? "" : absl::StrCat("; threads, not TMA, load ", what);
  };
  return absl::StrCat(by_threads(config.tma_tokens, "a"),
                      by_threads(config.tma_values, "b's values"),
                      by_threads(config.tma_scales, "b's scales"));
}

}  // namespace tilepipe::detail::unpacking
