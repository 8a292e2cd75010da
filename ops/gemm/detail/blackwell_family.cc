// The products of SM100 and SM120. Every tiling sums an element alike, so its bits depend on its
// two rows alone. There is no cost model: a rule orders the candidates.
#include <algorithm>

#include <tilepipe/ops/gemm/detail/family.h>
#include <tilepipe/ops/gemm/device/detail/blackwell_operands.h>

namespace tilepipe::detail::blackwell {
namespace {

constexpr int kTile = 128;
constexpr int kWideTile = 256;
constexpr int kAnyStages = 16;

BlackwellTiles tiles_of(const GemmProblem& problem, const GemmConfig& c) {
  return problem.family == &kSm100Family ? BlackwellTiles::of_sm100(c)
                                         : BlackwellTiles::of_sm120(c);
}

// Packed fp4 as `TmaSpreadSource` wants it.
TensorMapSpec spreading(const TensorRef& values, int box_rows) {
  const i64 batches = values.rank() == 3 ? values.shape[0] : 1;
  const i64 row_bytes = values.rows() > 1 ? values.strides.end()[-2] : values.cols();
  return {.address = values.data,
          .rank = 3,
          .dims = {2 * values.cols(), values.rows(), batches},
          .stride_bytes = {row_bytes, batches > 1 ? values.strides[0] : row_bytes * values.rows()},
          .box = {kSpreadElements, box_rows, 1},
          .swizzle_bytes = 128,
          .spread_nibbles = true};
}

bool multiplies(Format a, Format b) {
  if (a.is_microscaled()) return a.scale == b.scale && a.scale_block == b.scale_block;
  return a == b && (a == Format::plain(DType::kBf16) || a == Format::plain(DType::kF16));
}

absl::Status check(const GemmCall& call) {
  if (call.b.packed) return absl::UnimplementedError("b was prepared for sm_90a, and needs sm_90a");
  if (is_fp8(call.d.values.dtype))
    return absl::UnimplementedError("d is FP8; an 8-bit output needs sm_90a");
  return check_wide_output(call);
}

void describe(const GemmCall& call, GemmProblem& problem) {
  const auto& [a, b, d, groups, options] = call;
  GemmConfig& c = problem.given;
  const auto fits = [&](const GemmOperand& operand) {
    return tma_loads(operand.values) && (!tiles_of(problem, c).spreads(operand.format().element) ||
                                         validate(spreading(operand.values, kTile)).ok());
  };
  c.scale_block = a.format().scale_block.col;
  c.tma_operands = fits(a) && fits(b);
  // Half a tile of B is less than an atom of scales, which is the least that TMA loads.
  c.tma_scales =
      c.scale_block == 0 || (c.tma_operands && !c.halves() && scale_atoms(a) && scale_atoms(b));

  EpilogueConfig& steps = c.epilogue;
  steps.bias = {};
  steps.any_bias = true;
  steps.paired |= !steps.c.present && !steps.residual.present &&
                  steps.b_scale != EpilogueConfig::Scales::kEachRow;
}

StageTiles tiles(const GemmProblem& problem, const GemmConfig& c) {
  const BlackwellTiles of = tiles_of(problem, c);
  const int halves = c.halves() ? 2 : 1;
  const auto values = [&](DType type, int rows, int pieces) {
    return StageTile{c.scale_block > 0 ? DType::kU8 : type, of.values(type, rows / pieces),
                     c.tma_operands, pieces};
  };
  const auto scales = [&](int rows) {
    return StageTile{DType::kU32, scale_atoms_layout(of.scales_per_row()), c.tma_scales,
                     c.scale_block > 0 ? rows / kScaleAtomRows : 0};
  };
  return {values(c.input, c.tile_m, 1), values(c.input_b, c.tile_n, halves), scales(c.tile_m),
          scales(c.tile_n)};
}

GemmPlan plan_of(const GemmProblem& problem, int tile_n, int stage_k, int smem_bytes) {
  GemmConfig c = problem.given;
  c.tile_m = kTile;
  c.tile_n = tile_n;
  c.stage_k = stage_k;
  c.cluster_m = 1;
  c.output_slots = 1;
  c.stages = stages_that_fit(problem, c, kAnyStages, smem_bytes);
  return {c};
}

i64 tiles_down(const GemmProblem& problem) {
  const bool counted = problem.given.work().clips_rows();
  return problem.groups * ceil_div<i64>(counted ? problem.expected_count : problem.m, kTile);
}

std::vector<GemmPlan> sm100_candidates(const GemmProblem& problem) {
  const GemmConfig& given = problem.given;
  // The ring of accumulators has barriers too, which are padded to the tiles' alignment.
  constexpr int kSmemBytes = kMaxSmemBytes - 1024;
  const int one_span = 128 / size_of(given.input) * tiles_of(problem, given).packing(given.input);
  std::vector plans{plan_of(problem, kTile, one_span, kSmemBytes)};
  // Two wide accumulators leave no tensor memory for scales.
  if (given.tma_operands && given.scale_block == 0) {
    // A wider tile reads less shared memory for each product, which pays once it fills the SMs.
    const bool fills = tiles_down(problem) * (problem.n / kWideTile) >= problem.sms;
    plans.insert(fills ? plans.begin() : plans.end(),
                 plan_of(problem, kWideTile, one_span, kSmemBytes));
  }
  // Four warps store, where `stages_that_fit` counts the eight of two warpgroups.
  for (GemmPlan& plan : plans) plan.config.output_slots *= 2;
  return plans;
}

// A stage must hold a whole word of MX scales. Plain stages are shallow, so that more of them fit.
std::vector<GemmPlan> sm120_candidates(const GemmProblem& problem) {
  return {plan_of(problem, kTile, problem.given.scale_block > 0 ? 128 : 32, kSm120SmemBytes)};
}

GemmEstimate estimate(const GemmProblem& problem, const GemmPlan& plan) {
  const i64 count = tiles_down(problem) * ceil_div<i64>(problem.n, plan.config.tile_n);
  return {0, std::min<i64>(count, problem.sms), ceil_div<i64>(count, problem.sms)};
}

KernelName kernel(const GemmProblem& problem, const GemmConfig& /*config*/) {
  if (problem.family == &kSm100Family) return {"ops/gemm/sm100/kernel.h", "detail::Sm100Gemm"};
  return {"ops/gemm/sm120/kernel.h", "detail::Sm120Gemm"};
}

absl::Status bind_values(const Binding& bind, int tile, const char* name,
                         const GemmOperand& operand, MatrixHandle& matrix) {
  TILEPIPE_RETURN_IF_ERROR(bind.input(tile, name, operand.values, matrix));
  if (bind.config.tma_operands &&
      tiles_of(bind.problem, bind.config).spreads(operand.format().element)) {
    TILEPIPE_ASSIGN_OR_RETURN(matrix.map,
                              bind.device.encode(spreading(over_batch(operand.values, bind.shape),
                                                           bind.access[tile].box.rows)));
  }
  return absl::OkStatus();
}

absl::Status bind_operands(const Binding& bind, BoundParams& params) {
  const auto& [a, b, d, groups, options] = bind.call;
  auto& p = params.emplace<BlackwellParams<>>();
  TILEPIPE_RETURN_IF_ERROR(bind_values(bind, 0, "a", a, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind_values(bind, 1, "b", b, p.b));
  if (bind.config.scale_block == 0) return absl::OkStatus();
  p.a_batch_rows = batch_rows(a);
  p.b_batch_rows = batch_rows(b);
  TILEPIPE_RETURN_IF_ERROR(bind.scales(2, "a.scales", a, p.a_scales));
  return bind.scales(3, "b.scales", b, p.b_scales);
}

// The two differ in their candidates, and in what `tiles_of` and `kernel` give them.
constexpr GemmFamily family(const char* name, const char* arch,
                            decltype(GemmFamily::candidates) candidates) {
  return {name,  arch,       multiplies, check,  describe,
          tiles, candidates, estimate,   kernel, bind_operands};
}

}  // namespace
}  // namespace tilepipe::detail::blackwell

const tilepipe::detail::GemmFamily tilepipe::detail::kSm100Family =
    blackwell::family("sm100 gemm", "sm_100a", blackwell::sm100_candidates);
const tilepipe::detail::GemmFamily tilepipe::detail::kSm120Family =
    blackwell::family("sm120 gemm", "sm_120a", blackwell::sm120_candidates);
