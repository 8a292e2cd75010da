#include <algorithm>
#include <array>
#include <cmath>

#include <range/v3/view/cartesian_product.hpp>

#include <tilepipe/ops/sparse/choice.h>
#include <tilepipe/pipeline/cluster_sum.h>
#include <tilepipe/pipeline/transposing_epilogue.h>

namespace tilepipe::detail {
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

int metadata_bytes(const GemmConfig& c, MetadataWay way) {
  return metadata_layout_of(c, way).size() * (way == MetadataWay::kNatural ? 1 : 4);
}

// Mirrors the kernel's `Smem`, whose ring starts and ends on 1024 bytes.
int stages_that_fit(const GemmConfig& c, MetadataWay way) {
  const int sparse_rows = sparse_side(c).rows;
  const int dense_rows = dense_side(c).rows;
  const int slab_bytes =
      c.swapped() ? 2 * transposed_slab_layout(c.tile_m).size() : kWarpRows * 128;
  const int before_ring = (c.tma_output ? 4 * c.warpgroups() * c.output_slots * slab_bytes : 1) +
                          cluster_sum_bytes(c.cluster_k, sparse_rows, dense_rows);
  const int stage_bytes =
      (sparse_rows * 64 + dense_rows * 128) * c.depth + metadata_bytes(c, way) + 16;
  return std::min((kMaxSmemBytes - round_up(before_ring, 1024)) / stage_bytes, kMaxStages);
}

GemmConfig with_tiling(GemmConfig c, MetadataWay way, Tile tile, int sharers, int split) {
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
  c.stages = stages_that_fit(c, way);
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

// By a model of an H100 whose constants are rounded from timings of raw kernels. It only
// has to rank the candidates.
GemmEstimate estimate_sparse(const GemmConfig& c, const GemmProblem& problem) {
  // Bytes in a cycle, for each SM: its share of the whole, and the most that it can take.
  constexpr double kMemoryShare = 15;
  constexpr double kMostFromMemory = 27;
  constexpr double kL2Share = 37;
  constexpr double kMostFromL2 = 50;
  constexpr double kLaunchCycles = 3000;
  const OperandTiling sparse = sparse_side(c);
  const OperandTiling dense = dense_side(c);
  const auto sparse_rows = static_cast<double>(c.swapped() ? problem.n : problem.m);
  const auto dense_rows = static_cast<double>(c.swapped() ? problem.m : problem.n);
  const auto k = static_cast<double>(problem.k);
  const double sms = problem.sms;
  const int cluster = c.cluster().size();
  const double tiles = std::ceil(sparse_rows / (sparse.rows * dense.shared.blocks)) *
                       std::ceil(dense_rows / dense.rows) * cluster;
  // Clusters of four leave some SMs of a card over.
  const double places =
      std::max(std::floor(sms * (cluster > 2 ? 0.91 : 1) / cluster), 1.0) * cluster;
  const double waves = std::ceil(tiles / places);
  const double steps = std::max(std::ceil(std::ceil(k / c.tile_k()) / c.cluster_k), 1.0);

  // Shared memory cannot feed the sparse tensor cores at their full rate.
  const double mmas = c.depth * (sparse.rows / 64.0) * (48 + 1.08 * dense.rows);
  // A lone warpgroup has no other to fill the gaps between its MMAs.
  const double gaps =
      c.warpgroups() > 1 ? 0 : 150 + (c.promoted() ? c.depth * (80 + dense.rows) : 0);
  const double tensor = waves * (steps * (mmas + gaps) + sparse.rows * dense.rows / 16.0);
  const double tile_bytes =
      steps * c.depth *
      (72.0 * sparse.rows + 128 * std::min<double>(dense.rows, dense_rows) / dense.shared.blocks);
  const double l2 = tile_bytes * std::max(tiles / (kL2Share * sms), waves / kMostFromL2);
  const double bytes = (0.5625 * sparse_rows + dense_rows) * k * size_of(c.input) +
                       sparse_rows * dense_rows * size_of(c.output);
  const double memory = bytes * std::max(1 / (kMemoryShare * sms), waves / tiles / kMostFromMemory);

  // The three overlap, but never wholly.
  const double overlapped =
      std::pow(std::pow(tensor, 8) + std::pow(l2, 8) + std::pow(memory, 8), 1.0 / 8);
  const double reduction = c.cluster_k > 1 ? waves * (500 + 2 * dense.rows * c.cluster_k) : 0;
  const char* limit = tensor >= std::max(l2, memory) ? "tensor cores"
                      : l2 > memory                  ? "L2"
                                                     : "memory";
  return {kLaunchCycles + overlapped + reduction + (cluster > 1 ? 150 : 0) + dense.rows * c.depth,
          static_cast<i64>(std::min(tiles, places)), static_cast<i64>(waves), limit};
}

}  // namespace

std::vector<GemmConfig> sparse_candidates(const GemmProblem& problem, MetadataWay way) {
  std::vector<GemmConfig> configs;
  for (const auto& [tile, sharers, split] :
       ranges::views::cartesian_product(kTiles, kSharers, kSplits)) {
    if (sharers * split > problem.sms || (problem.one_order && split > 1)) continue;
    const GemmConfig config = with_tiling(problem.given, way, tile, sharers, split);
    if (is_possible(config, way)) configs.push_back(config);
  }
  return configs;
}

absl::StatusOr<std::vector<RankedPlan>> rank_sparse(const GemmProblem& problem, MetadataWay way) {
  std::vector<RankedPlan> ranked;
  std::string others;
  for (const GemmConfig& config : sparse_candidates(problem, way)) {
    const GemmPlan plan{config};
    if (allows(problem.pinned, plan.tiling())) {
      ranked.push_back({plan, estimate_sparse(config, problem)});
    } else {
      others += "\n  " + to_string(plan.tiling());
    }
  }
  if (ranked.empty()) {
    return bad_argument("the tiling is '%s'; with these tensors and options there are only:%s",
                        to_string(problem.pinned), others);
  }
  std::ranges::stable_sort(ranked, {}, [](const RankedPlan& each) { return each.estimate.cycles; });
  return ranked;
}

absl::StatusOr<GemmConfig> choose_sparse(const GemmProblem& problem, MetadataWay way) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto ranked, rank_sparse(problem, way));
  return ranked[0].plan.config;
}

KernelSpec sparse_kernel(const GemmConfig& config, MetadataWay way,
                         const std::optional<CustomStep>& custom) {
  constexpr std::array kWays{"kPacked", "kNatural", "kThreads"};
  return {fused_module("ops/sparse/gemm_kernel.h", custom),
          absl::StrFormat("SparseGemm<%s, MetadataWay::%s%s>", spelling_of(config),
                          kWays[static_cast<size_t>(way)], custom ? ", " + custom->type : "")};
}

}  // namespace tilepipe::detail
