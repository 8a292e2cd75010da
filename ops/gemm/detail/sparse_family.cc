// Hopper's products with one 2:4 operand. With the swapped schedule that is B, and otherwise A.
#include <algorithm>

#include <range/v3/view/cartesian_product.hpp>

#include <tilepipe/ops/formats/sparse/bind.h>
#include <tilepipe/ops/gemm/detail/cost.h>
#include <tilepipe/ops/gemm/detail/family.h>
#include <tilepipe/ops/gemm/sm90/sparse_kernel.h>

namespace tilepipe::detail::sparse {
namespace {

// As the MMA sees it.
struct Tile {
  int sparse_rows;
  int dense_rows;
  int depth;
};

// Small tiles stream the sparse operand from memory, and are deep so as to read long runs of it.
constexpr std::array kTiles{Tile{128, 256, 1}, Tile{256, 192, 1}, Tile{128, 192, 1},
                            Tile{128, 128, 2}, Tile{64, 128, 2},  Tile{128, 64, 2},
                            Tile{64, 64, 2},   Tile{128, 32, 2},  Tile{64, 32, 4},
                            Tile{128, 16, 2},  Tile{64, 16, 4}};
constexpr std::array kSharers{2, 1};
constexpr std::array kSplits{1, 2, 4};
constexpr int kMaxStages = 12;

bool multiplies(Format a, Format b) {
  return a.two_of_four != b.two_of_four && !a.scale && !b.scale &&
         are_partners(a.element, b.element);
}

absl::Status check(const GemmCall& call) {
  const auto& [a, b, d, groups, options] = call;
  if (groups != nullptr)
    return absl::UnimplementedError("an operand is sparse, and no grouped product takes that");
  if (options.epilogue.gate == Gate::kHalves) {
    return absl::UnimplementedError(
        "a sparse product has no gate of two halves: interleave the rows of b, and use "
        "Gate::kInterleaved");
  }
  const Argument dense = a.meta ? Argument{"b", b.values} : Argument{"a", a.values};
  TILEPIPE_RETURN_IF_ERROR(check_argument(dense, {dense.tensor.dtype}));
  TILEPIPE_RETURN_IF_ERROR(check_argument({"d", d.values}, {d.values.dtype}));
  const bool integers = d.values.dtype == DType::kI32 && !is_float(a.values.dtype);
  return integers ? absl::OkStatus() : check_wide_output(call);
}

void describe(const GemmCall& call, GemmProblem& problem) {
  const bool swapped = call.b.meta.has_value();
  const GemmOperand& sparse = swapped ? call.b : call.a;
  const TensorRef& dense = swapped ? call.a.values : call.b.values;
  const bool fits = tma_loads(dense);
  GemmConfig& c = problem.given;
  c.schedule = swapped ? Schedule::kSwapped : Schedule::kCooperative;
  c.tma_operands = (fits || (size_of(dense.dtype) == 2 && tma_loads(dense.transposed()))) &&
                   tma_loads(sparse.values);
  (swapped ? c.a_transposed : c.b_transposed) = c.tma_operands && !fits;
  problem.metadata = best_metadata_way(sparse.as_sparse());
  problem.constant_weights &= swapped;
}

StageTiles tiles(const GemmProblem& problem, const GemmConfig& c) {
  const MetadataWay way = problem.metadata;
  return {{{sparse_side(c).type, values_layout(c), c.tma_operands, 1, sparse_side(c).shared.blocks},
           {dense_side(c).type, dense_layout(c), c.tma_operands, 1, dense_side(c).shared.blocks},
           {way == MetadataWay::kNatural ? DType::kU8 : DType::kU32, metadata_layout_of(c, way),
            way != MetadataWay::kThreads, 1}}};
}

GemmConfig with_tiling(const GemmProblem& problem, Tile tile, int sharers, int split) {
  GemmConfig c = problem.given;
  const bool swapped = c.swapped();
  c.tile_m = swapped ? tile.dense_rows : tile.sparse_rows;
  c.tile_n = swapped ? tile.sparse_rows : tile.dense_rows;
  c.depth = tile.depth;
  // The dense tile is the larger one, so it is the one to share.
  c.cluster_m = swapped ? 1 : sharers;
  c.cluster_n = swapped ? sharers : 1;
  c.cluster_k = split;
  if (swapped) {
    c.tma_output &=
        tile.dense_rows > 32 && size_of(c.output) == 2 && c.epilogue.gate == Gate::kNone;
  }
  c.output_slots = 1;
  c.stages = stages_that_fit(problem, c, kMaxStages);
  return c;
}

// The large tiles leave few registers for FP8's partial sums and for what an epilogue loads.
bool fits_registers(const GemmConfig& c) {
  const EpilogueConfig& steps = c.epilogue;
  if (sparse_side(c).rows == 256) return !c.promoted() && c.tma_output && !steps.has_steps();
  if (dense_side(c).rows <= 128) return true;
  const int matrices = (steps.c.present ? 1 : 0) + (steps.residual.present ? 1 : 0);
  const bool scales_tokens = c.swapped() && steps.a_scale == EpilogueConfig::Scales::kEachRow;
  if (matrices + (scales_tokens ? 1 : 0) > 1) return false;
  if (dense_side(c).rows < 256) return true;
  if (c.promoted()) return c.tma_output && matrices == 0;
  return c.tma_output || c.swapped() || !steps.has_steps();
}

bool is_possible(const GemmConfig& c, MetadataWay way) {
  const OperandTiling sparse = sparse_side(c);
  const OperandTiling dense = dense_side(c);
  // The threads' loads cannot multicast, and need registers that large tiles do not spare.
  if (!c.tma_operands) return sparse.rows == 128 && dense.rows == 128 && c.cluster().size() == 1;
  if (dense.rows > 128 && (c.cluster_k > 1 || way == MetadataWay::kThreads)) return false;
  if (!fits_registers(c)) return false;
  if (dense.rows < 64 && (dense.transposed || dense.shared.blocks > 1)) return false;
  // Without the transposing epilogue, a tile's output must be whole slabs.
  const int output_cols = c.epilogue.gate == Gate::kNone ? c.tile_n : c.tile_n / 2;
  if (!c.swapped() && output_cols * size_of(c.output) % 128 != 0) return false;
  return c.cluster().size() <= 4 && c.stages >= 3;
}

std::vector<GemmPlan> candidates(const GemmProblem& problem) {
  std::vector<GemmPlan> plans;
  for (const auto& [tile, sharers, split] :
       ranges::views::cartesian_product(kTiles, kSharers, kSplits)) {
    const GemmConfig config = with_tiling(problem, tile, sharers, split);
    if (is_possible(config, problem.metadata)) plans.push_back({config});
  }
  return plans;
}

KernelName kernel(const GemmProblem& problem, const GemmConfig& /*config*/) {
  constexpr std::array kWays{"MetadataWay::kPacked", "MetadataWay::kNatural",
                             "MetadataWay::kThreads"};
  return {"ops/gemm/sm90/sparse_kernel.h", "SparseGemm",
          kWays[static_cast<size_t>(problem.metadata)]};
}

absl::Status bind_operands(const Binding& bind, BoundParams& params) {
  const bool swapped = bind.config.swapped();
  const GemmOperand& sparse = swapped ? bind.call.b : bind.call.a;
  const GemmOperand& dense = swapped ? bind.call.a : bind.call.b;
  auto& p = params.emplace<SparseParams<>>();
  TILEPIPE_RETURN_IF_ERROR(bind.input(0, swapped ? "b.values" : "a.values", sparse.values, p.a));
  TILEPIPE_RETURN_IF_ERROR(
      bind.input(1, swapped ? "a" : "b", dense.values, p.b, dense_side(bind.config).transposed));
  return bind_metadata(bind.device, swapped ? "b" : "a", sparse.as_sparse(),
                       {bind.problem.metadata, size_of(bind.config.input), bind.access[2].box},
                       p.meta.tiles, p.meta.natural);
}

std::string notes(const GemmProblem& problem) {
  return problem.metadata == MetadataWay::kThreads
             ? "; TMA cannot address the metadata, which pack_metadata would mend"
             : "";
}

constexpr GemmFamily kFamily{"sparse gemm", "sm_90a",      multiplies, check,
                             describe,      tiles,         candidates, hopper_estimate,
                             kernel,        bind_operands, notes};

}  // namespace
}  // namespace tilepipe::detail::sparse

const tilepipe::detail::GemmFamily tilepipe::detail::kSparseFamily = sparse::kFamily;
