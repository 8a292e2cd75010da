// What the GEMM kernels share: their roles, load loop, epilogue and schedule, as a config picks
// them.
#pragma once

#include <tilepipe/ops/gemm/device/operands.h>
#include <tilepipe/pipeline/epilogue.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/stage_mask.h>
#include <tilepipe/pipeline/transposing_epilogue.h>

namespace tilepipe::detail {

// `Custom` is the user's own step of the epilogue.
template <GemmConfig C, class Custom, class OperandsT = GemmOperands<C>> struct GemmParts {
  using Operands = OperandsT;
  static constexpr ClusterShape kCluster = C.cluster();
  static constexpr WorkShape kWork = C.work();
  static constexpr EpilogueConfig kEpilogue = C.epilogue;
  static constexpr bool kClips = kWork.clips_rows();
  static constexpr bool kOnlyTma = Operands::kLoadThreads == 1;
  // A lone TMA thread needs few registers, and sums in f32 need all that they can get.
  static constexpr bool kMovesRegisters = C.warpgroups() == 2 && C.blocks_per_sm == 1;
  static constexpr int kMathRegisters = !kMovesRegisters                                 ? 0
                                        : !C.tma_operands                                ? 216
                                        : kOnlyTma && C.looks_ahead() && C.tile_n == 256 ? 240
                                                                                         : 232;

  using Math = Role<"math", RoleShape{C.warpgroups() * kWarpgroupThreads, kMathRegisters,
                                      C.schedule == Schedule::kPingPong ? 2 : 1}>;
  using Load = Role<"load", RoleShape{Operands::kLoadThreads,
                                      kMovesRegisters ? 504 - 2 * kMathRegisters : 0}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  static constexpr BlockShape kShape{Team::kShape.threads, kCluster.size(), C.blocks_per_sm, true};

  using Queue = WorkQueue<kWork>;
  using Work = typename Queue::Work;
  using Ring =
      Link<Team, Load, InputTilePipeline<typename Operands::Tiles, C.stages>, Math, kCluster>;
  using Mma = typename Operands::template Mma<Ring>;

  using Out = ElementOf<C.output>;
  using Output = Select<
      C.swapped(),
      Select<C.tma_output, TransposingEpilogue<Out, Math, C.tile_m, C.output_slots, kClips>,
             DirectTransposingEpilogue<Out>>,
      Select<C.tma_output, TmaEpilogue<Out, Math, C.output_slots, kClips>, DirectEpilogue<Out>>>;
  using Params = typename Operands::template Params<typename Output::Sink>;

  // A group's tiles hang over into padding, which may never have been written.
  TILEPIPE_DEVICE static void allow_padding() {
    if constexpr (kWork.has_counts()) isa::allow_unwritten_loads();
  }

  TILEPIPE_DEVICE static void load(typename Ring::Producer producer, const Params& p) {
    allow_padding();
    for (const Work work : Queue(p.schedule)) {
      const Coord origin = work.origin();
      for (int step = 0; step < work.k_tiles(); ++step) {
        const int k = work.k(C.promoted() ? step : work.zigzag(step));
        producer.acquire().load(Operands::boxes(p, work, origin, k));
      }
    }
  }

  // The stage of this step, with only the work's own columns in it.
  TILEPIPE_DEVICE static auto acquire(typename Ring::Consumer consumer,
                                      [[maybe_unused]] const Work& work, [[maybe_unused]] int step,
                                      Site site = Site::here()) {
    auto stage = consumer.acquire(site);
    if constexpr (C.grouping == Grouping::kDepth) {
      const int k = work.k(step);
      keep_columns(stage, consumer.warp(), work.k_begin() - k, work.k_end() - k, site);
    }
    return stage;
  }

  // The sums, after the epilogue's steps.
  template <class Sums>
  TILEPIPE_DEVICE static auto outputs(const Params& p, Sums& sums, const Work& work, int warp) {
    constexpr OutputForm kForm = C.swapped()  ? OutputForm::kTransposed
                                 : C.halves() ? OutputForm::kHalves
                                              : OutputForm::kPlain;
    const auto out = outputs_of<kForm>(sums, work.place(), warp);
    // The next MMA names these registers as inputs, so the compiler would keep their old values,
    // and give the steps' results as many registers again.
    if constexpr (kEpilogue.has_steps()) sums = Sums{};
    return apply_epilogue<kEpilogue, Custom>(p.epilogue, out);
  }
  template <class Sums>
  using OutputTile = Select<kEpilogue.gate == Gate::kNone,
                            Select<kEpilogue.has_steps(), typename Sums::template As<float>, Sums>,
                            WarpgroupTile<float, Sums::kRows, Sums::kCols / 2>>;
};

}  // namespace tilepipe::detail
