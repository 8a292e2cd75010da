// The roles and links of SM100's GEMM kernel, as a config and its operands pick them.
#pragma once

#include <tilepipe/ops/gemm/device/detail/output.h>
#include <tilepipe/ops/gemm/device/detail/walk.h>
#include <tilepipe/pipeline/epilogue/cluster_sum.h>
#include <tilepipe/pipeline/sm100/output_pipeline.h>
#include <tilepipe/pipeline/sm100/ready_link.h>
#include <tilepipe/pipeline/sm100/scale_narrowing.h>
#include <tilepipe/pipeline/sm100/unpacking.h>

namespace tilepipe::detail {

template <GemmConfig C, class Operands> struct Sm100Parts {
  static constexpr bool kUnpacks = requires { typename Operands::Weights; };
  static constexpr bool kNarrows = C.scaled() && C.power_of_two_scales;
  static constexpr bool kPromotes = C.scaled() && !C.power_of_two_scales;
  static constexpr bool kWaitsForReady = kUnpacks || kNarrows;
  static constexpr int kBlocks = C.paired ? 2 : 1;
  static constexpr int kCols = C.swapped() ? C.tile_m : C.tile_n;  // Of the MMA.
  static_assert((C.swapped() ? C.tile_n : C.tile_m) == kTmemLanes,
                "A block has 128 rows of an MMA.");

  // A thread of the epilogue holds half of its row's sums, so a wide tile needs the others'
  // registers. Threads that copy keep more of their own.
  static constexpr bool kMoves = kCols > 64;
  static constexpr bool kCopies = Operands::kLoadThreads == kWarpgroupThreads;
  static constexpr int kOfMath = !kCopies ? 232 : kCols > 128 ? 200 : 184;
  static constexpr int kOfLoad = !kCopies ? 40 : 472 - 2 * kOfMath;
  using Math = Role<"epilogue", RoleShape{2 * kWarpgroupThreads, kMoves ? kOfMath : 0}>;
  using Load = Role<"load", RoleShape{Operands::kLoadThreads, kMoves ? kOfLoad : 0}>;
  using Issue = Role<"mma", RoleShape{kWarpThreads}>;
  using Narrow = Role<"scales", RoleShape{kWarpThreads}>;
  static constexpr ClusterShape kCluster = C.cluster();
  using Team = ClusterRoles<kCluster, BlocksPerSm<C.blocks_per_sm>, Math, Load, Issue, Narrow>;

  static constexpr auto payload() {
    using Loaded = typename Operands::Tiles;
    if constexpr (kNarrows) {
      return Identity<
          NarrowedPayload<typename Loaded::template Tile<0>, typename Loaded::template Tile<1>,
                          typename Loaded::template Tile<2>, typename Loaded::template Tile<3>,
                          SMemTile<ue8m0, narrowed_scales_layout(kTmemLanes)>,
                          SMemTile<ue8m0, narrowed_scales_layout(kCols)>>>{};
    } else {
      return Identity<Loaded>{};
    }
  }
  using Tiles = typename decltype(payload())::Type;
  using Issuer = Select<C.paired, Paired<Issue, !kWaitsForReady>, Issue>;
  using Readers = Select<kNarrows, Consumers<Issuer, Writing<Narrow>>,
                         Select<kUnpacks || kPromotes, Consumers<Issuer, Math>, Issuer>>;
  static constexpr ClusterShape kSharedBy =
      C.share_a().blocks * C.share_b().blocks > 1 ? kCluster : ClusterShape{};
  using Ring = Link<Team, Load, InputTilePipeline<Tiles, C.stages>, Readers, kSharedBy>;
  using Ready = ReadyLink<Select<kUnpacks, Math, Narrow>, (kWaitsForReady ? C.stages : 1), kBlocks>;

  using MmaRing = typename Ring::template SeenBy<Issue>;
  using Mma = TensorMemoryMma<MmaRing,
                              Select<kUnpacks, UnpackedOperands<MmaRing>, SharedOperands<MmaRing>>>;
  // Promotion takes an accumulator for each stage.
  static constexpr int kAccumulators =
      min_of((kTmemColumns / C.blocks_per_sm - Mma::kScaleColumns) / kCols, kPromotes ? 4 : 2);
  using Accumulators = OutputLink<Team, Issue, OutputTilePipeline<kAccumulators, kCols, kBlocks>,
                                  Math, Mma::kScaleColumns>;

  using Sums = WarpgroupTile<float, kWarpgroupRows, kCols>;
  using Split = ClusterSum<Team, Math, Sums>;
  using Stealing = Select<!C.steals, NoStealing,
                          Select<kNarrows, WorkStealing<Team, Load, Issue, Math, Narrow>,
                                 WorkStealing<Team, Load, Issue, Math>>>;

  struct Smem : MainLoop<C, Operands>::IndexStorage, Stealing::Storage, Split::Storage {
    typename Accumulators::Storage accumulators;
    typename Ready::Storage ready;
    typename OutputOf<C, Math>::Type::Storage slabs;
    typename Ring::Storage ring;
  };

  struct Links {
    Ring ring;
    Accumulators accumulators;
    Ready ready;
    Split split;
    Stealing stealing;

    TILEPIPE_DEVICE explicit Links(Smem& smem)
        : ring(smem.ring, "operands"),
          accumulators(smem.accumulators, "accumulators"),
          ready(smem.ready),
          split(smem),
          stealing(smem) {}
  };
};

}  // namespace tilepipe::detail
