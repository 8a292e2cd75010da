// What Hopper's and SM120's GEMM kernels share: their roles, ring and epilogue, as a config picks
// them.
#pragma once

#include <tilepipe/ops/gemm/device/detail/output.h>
#include <tilepipe/ops/gemm/device/main_loop.h>
#include <tilepipe/ops/gemm/sm90/dense_operands.h>
#include <tilepipe/pipeline/roles.h>

namespace tilepipe::detail {

// Registers for each thread. Three warpgroups launch with 168 each, and then share them out.
inline constexpr int kRegistersOfThree = 3 * 168;
inline constexpr int kMostMathRegisters = 240;
inline constexpr int kUsualMathRegisters = 232;
inline constexpr int kBesideCopyingThreads = 216;

// `Custom` is the user's own step of the epilogue.
template <GemmConfig C, class Custom, class Operands = GemmOperands<C>>
struct GemmParts : MainLoop<C, Operands> {
  using Loop = MainLoop<C, Operands>;
  using Loop::kEpilogue;
  using typename Loop::Work;
  static constexpr ClusterShape kCluster = C.cluster();
  static constexpr bool kLightLoad =
      Operands::kLoadThreads == 1 || (Operands::kLoadThreads == kWarpThreads && !C.indexes_groups);
  // A role that only starts copies needs few registers, and sums in f32 need all that they can get.
  static constexpr bool kMovesRegisters = C.warpgroups() == 2 && C.blocks_per_sm == 1;
  static constexpr bool kCopies = !C.tma_operands || (C.scale_block > 0 && !C.tma_scales);
  static constexpr int kMathRegisters = !kMovesRegisters ? 0
                                        : kCopies        ? kBesideCopyingThreads
                                        : kLightLoad && C.looks_ahead() && C.tile_n == 256
                                            ? kMostMathRegisters
                                            : kUsualMathRegisters;
  using Math = Role<"math", RoleShape{C.warpgroups() * kWarpgroupThreads, kMathRegisters,
                                      C.schedule == Schedule::kPingPong ? 2 : 1}>;
  using Load =
      Role<"load", RoleShape{Operands::kLoadThreads,
                             kMovesRegisters ? kRegistersOfThree - 2 * kMathRegisters : 0}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  static constexpr BlockShape kShape{Team::kShape.threads, kCluster.size(), C.blocks_per_sm, true};

  using Ring =
      Link<Team, Load, InputTilePipeline<typename Operands::Tiles, C.stages>, Math, kCluster>;
  using Mma = typename Operands::template Mma<Ring>;

  using Output = GemmOutput<C, Math>;
  using Params = typename Operands::template Params<typename Output::Sink>;

  // Into L2, for a kernel that has no registers to preload them into.
  TILEPIPE_DEVICE static void prefetch_addends(const Params& p, const Work& work, int warp) {
    prefetch_steps<C, Ring::kConsumer.threads>(p.epilogue, work, warp);
  }

  // The accumulator, after the epilogue's steps.
  template <class Accumulator, class Preloaded = NoStep>
  TILEPIPE_DEVICE static auto outputs(const Params& p, Accumulator& accumulator, const Work& work,
                                      int warp, const Preloaded& preloaded = {}) {
    const auto out = outputs_of<kOutputForm<C>>(accumulator, work.place(), warp);
    // The next MMA names these registers as inputs, so the compiler would keep their old values,
    // and give the steps' results as many registers again.
    if constexpr (kEpilogue.has_steps()) accumulator = Accumulator{};
    return apply_epilogue<kEpilogue, Custom>(p.epilogue, out, preloaded);
  }
  template <class Accumulator>
  using OutputTile =
      Select<kEpilogue.gate == Gate::kNone,
             Select<kEpilogue.has_steps(), typename Accumulator::template As<float>, Accumulator>,
             WarpgroupTile<float, Accumulator::kRows, Accumulator::kCols / 2>>;
};

}  // namespace tilepipe::detail
