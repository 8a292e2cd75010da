#include <algorithm>
#include <array>

#include <tilepipe/ops/gemm/choice.h>
#include <tilepipe/ops/microscaled/hopper.h>
#include <tilepipe/ops/microscaled/kernels.h>
#include <tilepipe/ops/spelling.h>
#include <tilepipe/pipeline/cluster_sum.h>
#include <tilepipe/pipeline/micro/weights.h>
#include <tilepipe/pipeline/transposing_epilogue.h>

namespace tilepipe::detail {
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
constexpr int kMathWarps = 8;
constexpr int kSmemOfOneOfTwo = 113 * 1024;

int weight_stage_bytes(const UnpackingPlan& plan) {
  const MicroFormat format = plan.unpacking.weights;
  return plan.gemm.tile_n *
         (kWeightStageCols / elements_per_byte(format) + kWeightStageCols / block_of(format));
}

// Mirrors the kernel's `Smem`, whose ring starts and ends on 1024 bytes.
int stages_that_fit(const UnpackingPlan& plan) {
  const GemmConfig& c = plan.gemm;
  const int slabs = c.tma_output ? kMathWarps * 2 * transposed_slab_layout(c.tile_m).size() : 1;
  const int partials = std::max(cluster_sum_bytes(c.cluster_k, c.tile_n, c.tile_m), 1);
  const int room =
      (c.blocks_per_sm == 1 ? kMaxSmemBytes : kSmemOfOneOfTwo) - round_up(slabs + partials, 1024);
  return std::min(room / (c.tile_m * kWeightStageCols * 2 + weight_stage_bytes(plan) + 16), 8);
}

// In cycles. A stage takes as long as the slowest of the tensor cores, the unpacking and L2.
double cost_of(const UnpackingPlan& plan, const GroupedShape& shape, int sms) {
  constexpr double kL2BytesPerCycle = 40;
  const GemmConfig& c = plan.gemm;
  // A group's count varies, so its tile should have room for twice what is expected.
  const bool counted = c.work().clips_rows();
  const i64 expected = counted ? std::max<i64>(shape.expected_count, 1) : shape.m;
  const i64 tokens = counted ? std::min(shape.m, expected + std::min<i64>(expected, 64)) : expected;
  const i64 groups = c.grouping == Grouping::kRows
                         ? std::min(shape.groups, ceil_div(shape.m, expected))
                         : shape.groups;
  const i64 blocks =
      groups * ceil_div<i64>(tokens, c.tile_m) * ceil_div<i64>(shape.n, c.tile_n) * c.cluster_k;
  // Clusters of four whole SMs leave some of a card over.
  const int usable = c.cluster_k > 2 && c.blocks_per_sm == 1 ? sms - sms / 11 : sms;
  const i64 turns = ceil_div<i64>(blocks, i64{usable} / c.cluster_k * c.cluster_k);

  const int mmas = c.tile_n / kWarpgroupRows * (kWeightStageCols / 16);
  // Instructions for each MMA. A lone block has too few warps to issue one in every cycle.
  const double unpacking =
      (plan.unpacking.packed ? 24 : 44) * (turns > 1 && c.blocks_per_sm > 1 ? 1.2 : 1.7);
  const double bytes =
      weight_stage_bytes(plan) +
      2.0 * kWeightStageCols * static_cast<double>(std::min<i64>(tokens, c.tile_m));
  const double stage =
      std::max(mmas * std::max(c.tile_m / 2.0 + 2, unpacking), bytes / kL2BytesPerCycle) + c.tile_m;
  const i64 stages = ceil_div<i64>(ceil_div<i64>(shape.k, kWeightStageCols), c.cluster_k);
  const double ending =
      300 + c.tile_m * c.tile_n / 16.0 + (c.cluster_k > 1 ? 400 + 4 * c.tile_m * c.cluster_k : 0);
  return static_cast<double>(turns) * (static_cast<double>(stages) * stage + ending);
}

std::string spelling_of(const UnpackingConfig& config) {
  Members members;
  members.add("weights", detail::spelling_of(config.weights));
  members.add_flag("packed", config.packed);
  members.add_flag("tma_values", config.tma_values, true);
  members.add_flag("tma_scales", config.tma_scales, true);
  members.add_flag("tma_tokens", config.tma_tokens, true);
  members.add_flag("widens_tokens", config.widens_tokens);
  if (config.widens_tokens) members.add("tokens", detail::spelling_of(config.tokens));
  return "detail::UnpackingConfig" + members.text();
}

}  // namespace

std::vector<UnpackingPlan> unpacking_candidates(const UnpackingPlan& given) {
  std::vector<UnpackingPlan> plans;
  for (const Tile& tile : kTiles) {
    // Experts bring enough tiles of their own.
    const int most_splits = given.gemm.work().clips_rows() ? 1 : tile.most_splits;
    for (int split = 1; split <= most_splits; split *= 2) {
      UnpackingPlan plan = given;
      GemmConfig& c = plan.gemm;
      c.tma_operands = given.unpacking.only_tma();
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
      c.stages = stages_that_fit(plan);
      plans.push_back(plan);
    }
  }
  return plans;
}

absl::StatusOr<UnpackingPlan> choose_unpacking(const UnpackingPlan& given,
                                               const GroupedShape& shape, int sms,
                                               const GemmOptions& options) {
  const bool one_order = needs_one_order(options);
  std::vector<UnpackingPlan> plans = unpacking_candidates(given);
  std::erase_if(plans, [&](const UnpackingPlan& plan) {
    return plan.gemm.cluster_k > (one_order ? 1 : sms) ||
           !allows(options.tiling, GemmPlan{plan.gemm}.tiling());
  });
  if (plans.empty()) {
    return bad_argument(
        "the tiling is '%s', which no microscaled kernel has here; they are swapped, with 16 to "
        "128 tokens by 128 or 256 rows%s",
        to_string(options.tiling), one_order ? ", and one order of summing rules out a split" : "");
  }
  return std::ranges::min(plans, {},
                          [&](const UnpackingPlan& plan) { return cost_of(plan, shape, sms); });
}

KernelSpec unpacking_kernel(const UnpackingPlan& plan, const std::optional<CustomStep>& custom) {
  return {fused_module("ops/microscaled/hopper_kernel.h", custom),
          absl::StrCat("detail::UnpackingGemm<", detail::spelling_of(plan.gemm), ", ",
                       spelling_of(plan.unpacking), custom ? ", " + custom->type : "", ">")};
}

std::vector<KernelSpec> micro_hopper_kernels() {
  std::vector<KernelSpec> kernels;
  const auto add = [&](const GemmConfig& gemm, const UnpackingConfig& unpacking) {
    for (const UnpackingPlan& plan : unpacking_candidates({gemm, unpacking}))
      kernels.push_back(unpacking_kernel(plan));
  };
  for (const MicroFormat format : kMicroFormats) {
    GemmConfig gemm;
    if (format == MicroFormat::kNvFp4) gemm.epilogue.b_scale = EpilogueConfig::Scales::kOne;
    add(gemm, {format});
    if (format != MicroFormat::kMxFp8) add(gemm, {format, true});
  }
  // The two layers of gpt-oss's experts.
  GemmConfig experts{.grouping = Grouping::kRows, .epilogue = {.bias = {true, DType::kBf16}}};
  add(experts, {MicroFormat::kMxFp4, true});
  experts.epilogue.activation = Activation::kClampedSwiglu;
  experts.epilogue.gate = Gate::kInterleaved;
  add(experts, {MicroFormat::kMxFp4, true});
  return kernels;
}

}  // namespace tilepipe::detail
