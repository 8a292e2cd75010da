// Estimates the time of a plan of Hopper's dense kernels, to rank plans with no tuning run.
#include <algorithm>
#include <cmath>

#include <tilepipe/ops/gemm/detail/dense_family.h>

namespace tilepipe::detail::dense {
namespace {

constexpr double kL2Bytes = 40e6;

// A problem as equal groups.
struct Work {
  double groups;
  double rows;
  double depth;

  explicit Work(const GemmProblem& p)
      : groups(static_cast<double>(p.groups)),
        rows(static_cast<double>(p.m)),
        depth(static_cast<double>(p.k)) {
    const auto expected = static_cast<double>(std::max<i64>(p.expected_count, 1));
    if (p.given.grouping == Grouping::kRows) groups = std::min(groups, std::ceil(rows / expected));
    if (p.given.work().clips_rows()) rows = expected;
    if (p.given.grouping == Grouping::kDepth) depth = expected;
  }
};

// Of the tensor cores, for one stage.
double stage_cycles(const GemmConfig& c) {
  const int mma_cols = c.swapped() ? c.tile_m : c.tile_n;
  const int row_blocks = (c.swapped() ? c.tile_n : c.tile_m) / kWarpgroupRows;
  // A narrow MMA waits for shared memory to deliver its 64 rows.
  const double mma = row_blocks * std::max(2.0 * mma_cols, 64.0 + mma_cols);
  if (!c.promoted()) return c.depth * mma * (c.warpgroups() == 1 ? 1.05 : 1);
  // One warpgroup's promotion hides only behind another's MMAs.
  const double promotion = (c.looks_ahead() ? 60 : 130) + (c.looks_ahead() ? 0.8 : 1.2) * mma_cols;
  const int others = c.warpgroups() * c.blocks_per_sm;
  return c.depth * std::max(mma + promotion * 0.3, (mma + row_blocks * promotion) / others);
}

// What the tensor cores wait for between two tiles.
double epilogue_cycles(const GemmConfig& c, double main_loop) {
  const EpilogueConfig& e = c.epilogue;
  const double steps = (e.has_steps() ? 1 : 0) + (e.activation > Activation::kRelu ? 4 : 0) +
                       (e.c.present || e.residual.present ? 3 : 0) + (e.requantize ? 2 : 0);
  const double unit = c.tile_m * c.tile_n / 32.0;
  const double store = !c.tma_output ? 3 : size_of(c.output) == 4 ? 2 : 1;
  if (c.schedule == Schedule::kPingPong)
    return std::max(0.0, 2 * unit * (steps + store) - main_loop);
  const bool deferred = !c.swapped() && (c.defers() || (c.looks_ahead() && store == 1));
  return 100 + unit * (steps + (deferred ? 0.3 : store));
}

}  // namespace

GemmEstimate estimate(const GemmProblem& problem, const GemmPlan& plan) {
  const GemmConfig& c = plan.config;
  const Work work(problem);
  const auto n = static_cast<double>(problem.n);
  const int cluster = c.cluster().size();
  const double tiles = work.groups * std::ceil(work.rows / (c.tile_m * c.cluster_m)) *
                       std::ceil(n / (c.tile_n * c.cluster_n)) * cluster * plan.slices;
  const double steps =
      std::max(std::ceil(std::ceil(work.depth / c.tile_k()) / (c.cluster_k * plan.slices)), 1.0);
  const double main_loop = steps * stage_cycles(c);
  const double tile_bytes = steps * 128 * c.depth *
                            (std::min<double>(c.tile_m, work.rows) / c.cluster_n +
                             static_cast<double>(c.tile_n) / c.cluster_m);
  const double operand_bytes = work.groups * (work.rows + n) * work.depth * size_of(c.input);
  const double bytes = operand_bytes + work.groups * work.rows * n * size_of(problem.given.output);
  auto [cycles, blocks, waves, limit] = overlapped(
      {tiles, main_loop + epilogue_cycles(c, main_loop), tile_bytes, bytes}, c, problem.sms, 6);

  // The first stage's way in and the last tile's way out.
  cycles += kLaunchCycles + (c.tile_m + c.tile_n) * c.depth +
            std::min<double>(c.tile_m, work.rows) * c.tile_n / 16;
  if (c.schedule == Schedule::kPingPong) cycles += c.tile_m * c.tile_n / 16.0;
  // MMAs on rows that are not there waste power, and only swapped kernels load weights ahead.
  if (!c.swapped() && work.rows <= (problem.constant_weights ? 128 : 64)) cycles *= 1.04;
  // A block with no rows helps to fetch B, but its partner must still take all of it in.
  if (c.cluster_m > 1 && work.rows <= c.tile_m) cycles *= 1.15;
  if (cluster > 1) cycles += 150;
  if (c.cluster_k > 1) cycles += static_cast<double>(waves) * (500 + 2 * c.tile_m * c.cluster_k);
  if (plan.slices > 1)
    cycles += kLaunchCycles + static_cast<double>(plan.workspace_bytes(problem)) * 2 /
                                  (kL2BytesPerCycle * problem.sms);
  if (plan.zigzag) cycles *= waves > 1 && operand_bytes > kL2Bytes ? 0.995 : 1.001;
  // A second block lets the next launch begin beside this one, which only short ones notice.
  if (c.blocks_per_sm > 1) cycles += cycles < 12000 || waves > 1 ? -100 : 400;

  return {cycles, blocks, waves, limit};
}

}  // namespace tilepipe::detail::dense
