// Hopper's products with microscaled weights, which the MMA role unpacks to bf16 in registers.
#include <algorithm>

#include <tilepipe/ops/detail/spelling.h>
#include <tilepipe/ops/formats/microscaled/detail/binding.h>
#include <tilepipe/ops/gemm/detail/family.h>
#include <tilepipe/ops/gemm/sm90/unpacking_kernel.h>

namespace tilepipe::detail::unpacking {
namespace {

struct Tile {
  int tokens;
  int rows;
  int most_splits;
};

// The largest reads less from L2 than a dense tile with multicast, and so needs no cluster.
constexpr std::array kTiles{Tile{16, 128, 4}, Tile{32, 128, 4},  Tile{64, 128, 4},
                            Tile{64, 256, 1}, Tile{128, 128, 2}, Tile{128, 256, 1}};
constexpr int kFewTokens = 32;

bool multiplies(Format a, Format b) {
  return b.is_microscaled() && (a.is_microscaled() || a == Format::plain(DType::kBf16));
}

absl::Status check(const GemmCall& call) {
  if (call.options.epilogue.gate == Gate::kHalves) {
    return absl::UnimplementedError(
        "the gate is kHalves; on sm_90a microscaled weights need kInterleaved, with the gates in "
        "even rows");
  }
  return check_wide_output(call);
}

void describe(const GemmCall& call, GemmProblem& problem) {
  const auto& [a, b, d, groups, options] = call;
  problem.unpacking = {.weights = *b.micro_format,
                       .packed = b.packed.has_value(),
                       .tma_values = b.packed || tma_loads(b.values),
                       .tma_scales = b.packed || scale_atoms(b),
                       .tma_tokens = !a.micro_format && tma_loads(a.values),
                       .widens_tokens = a.micro_format.has_value(),
                       .tokens = a.micro_format.value_or(*b.micro_format)};
  problem.constant_weights &= problem.unpacking.only_tma();
  GemmConfig& c = problem.given;
  c.input = c.input_b = DType::kBf16;
  // The swapped epilogue never loads two columns at once, so one kernel serves any strides.
  c.epilogue.paired = true;
}

StageTiles tiles(const GemmProblem& problem, const GemmConfig& c) {
  const UnpackingConfig& u = problem.unpacking;
  const int bands = c.tile_n / kScaleAtomRows;
  const StageTile tokens{DType::kBf16, c.stored_layout(c.tile_m, false), u.tma_tokens, 1};
  if (u.packed) return {{tokens, {DType::kU8, packed_band_layout(u.weights), true, bands}}};
  return {{tokens,
           {DType::kU8, stored_values_layout(u.weights, c.tile_n), u.tma_values, 1},
           {DType::kU32, scale_atoms_layout(kWeightStageCols / block_of(u.weights)), u.tma_scales,
            bands}}};
}

std::vector<GemmPlan> candidates(const GemmProblem& problem) {
  std::vector<GemmPlan> plans;
  for (const Tile& tile : kTiles) {
    // Experts bring enough tiles of their own.
    const int most_splits = problem.given.work().clips_rows() ? 1 : tile.most_splits;
    for (int split = 1; split <= most_splits; split *= 2) {
      GemmConfig c = problem.given;
      c.tma_operands = problem.unpacking.only_tma();
      c.tma_output = c.tma_output && tile.tokens > kFewTokens && size_of(c.output) == 2 &&
                     c.epilogue.gate == Gate::kNone;
      c.schedule = Schedule::kSwapped;
      c.tile_m = tile.tokens;
      c.tile_n = tile.rows;
      c.depth = kWeightStageCols * 2 / 128;
      c.cluster_m = 1;
      c.cluster_k = split;
      c.output_slots = 1;
      // A second block hides the first one's waits, and lets the next launch start beside this one.
      c.blocks_per_sm = c.tma_operands && tile.tokens <= kFewTokens ? 2 : 1;
      c.stages = stages_that_fit(problem, c, 8);
      plans.push_back({c});
    }
  }
  return plans;
}

// A stage takes as long as the slowest of the tensor cores, the unpacking and L2.
GemmEstimate estimate(const GemmProblem& problem, const GemmPlan& plan) {
  constexpr double kLoadBytesPerCycle = 40;
  const GemmConfig& c = plan.config;
  const int sms = problem.sms;
  const StageTiles stage_tiles = tiles(problem, c);
  const int weight_bytes = stage_tiles[1].bytes() + stage_tiles[2].bytes();
  // A group's count varies, so its tile should have room for twice what is expected.
  const bool counted = c.work().clips_rows();
  const i64 expected = counted ? std::max<i64>(problem.expected_count, 1) : problem.m;
  const i64 tokens =
      counted ? std::min(problem.m, expected + std::min<i64>(expected, 64)) : expected;
  const i64 groups = c.grouping == Grouping::kRows
                         ? std::min(problem.groups, ceil_div(problem.m, expected))
                         : problem.groups;
  const i64 blocks =
      groups * ceil_div<i64>(tokens, c.tile_m) * ceil_div<i64>(problem.n, c.tile_n) * c.cluster_k;
  // Clusters of four whole SMs leave some of a card over.
  const int usable = c.cluster_k > 2 && c.blocks_per_sm == 1 ? sms - sms / 11 : sms;
  const i64 turns = ceil_div<i64>(blocks, i64{usable} / c.cluster_k * c.cluster_k);

  const int mmas = c.tile_n / kWarpgroupRows * (kWeightStageCols / 16);
  // Instructions for each MMA. A lone block has too few warps to issue one in every cycle.
  const double unpacking =
      (problem.unpacking.packed ? 24 : 44) * (turns > 1 && c.blocks_per_sm > 1 ? 1.2 : 1.7);
  const double bytes =
      weight_bytes + 2.0 * kWeightStageCols * static_cast<double>(std::min<i64>(tokens, c.tile_m));
  const double stage =
      std::max(mmas * std::max(c.tile_m / 2.0 + 2, unpacking), bytes / kLoadBytesPerCycle) +
      c.tile_m;
  const i64 stages = ceil_div<i64>(ceil_div<i64>(problem.k, kWeightStageCols), c.cluster_k);
  const double ending =
      300 + c.tile_m * c.tile_n / 16.0 + (c.cluster_k > 1 ? 400 + 4 * c.tile_m * c.cluster_k : 0);
  const char* limit = bytes / kLoadBytesPerCycle + c.tile_m >= stage ? "L2"
                      : unpacking > c.tile_m / 2.0 + 2               ? "unpacking"
                                                                     : "tensor cores";
  return {
      kLaunchCycles + static_cast<double>(turns) * (static_cast<double>(stages) * stage + ending),
      std::min<i64>(blocks, i64{usable} * c.blocks_per_sm), turns, limit};
}

KernelName kernel(const GemmProblem& problem, const GemmConfig& /*config*/) {
  const UnpackingConfig& config = problem.unpacking;
  Members members;
  members.add("weights", spelling_of(config.weights));
  members.add_flag("packed", config.packed);
  members.add_flag("tma_values", config.tma_values, true);
  members.add_flag("tma_scales", config.tma_scales, true);
  members.add_flag("tma_tokens", config.tma_tokens, true);
  members.add_flag("widens_tokens", config.widens_tokens);
  if (config.widens_tokens) members.add("tokens", spelling_of(config.tokens));
  return {"ops/gemm/sm90/unpacking_kernel.h", "detail::UnpackingGemm",
          "detail::UnpackingConfig" + members.text()};
}

absl::Status bind_operands(const Binding& binding, BoundParams& params) {
  const auto& [a, b, d, groups, options] = binding.call;
  auto& p = params.emplace<UnpackingParams<>>();
  if (a.micro_format) {
    MicroRef tokens = a.as_micro();
    tokens.values = over_batch(tokens.values, binding.shape);
    tokens.scales = over_batch(tokens.scales, binding.shape);
    TILEPIPE_RETURN_IF_ERROR(bind_micro(binding.device, tokens, p.micro_tokens));
  } else {
    TILEPIPE_RETURN_IF_ERROR(binding.input(0, "a", a.values, p.a));
  }
  p.batch_rows = batch_rows(b);
  if (b.packed) return bind(binding.device, "b", *b.packed, binding.access[1], p.b);
  TILEPIPE_RETURN_IF_ERROR(binding.input(1, "b.values", b.values, p.b));
  return binding.scales(2, "b.scales", b, p.scales);
}

std::string notes(const GemmProblem& problem) {
  const UnpackingConfig& u = problem.unpacking;
  const auto by_threads = [](bool by_tma, const char* what) {
    return by_tma ? "" : absl::StrCat("; threads, not TMA, load ", what);
  };
  return absl::StrCat("; the weights are ", u.packed ? "packed " : "stored ", name_of(u.weights),
                      by_threads(u.tma_tokens, "a"), by_threads(u.tma_values, "b's values"),
                      by_threads(u.tma_scales, "b's scales"));
}

constexpr GemmFamily kFamily{"unpacking gemm", "sm_90a", multiplies, check,         describe, tiles,
                             candidates,       estimate, kernel,     bind_operands, notes};

}  // namespace
}  // namespace tilepipe::detail::unpacking

const tilepipe::detail::GemmFamily tilepipe::detail::kUnpackingFamily = unpacking::kFamily;
