// What the GEMM kernels share: their roles, sources, epilogue and schedule, as a config picks them.
#pragma once

#include <tilepipe/ops/gemm/config.h>
#include <tilepipe/pipeline/epilogue.h>
#include <tilepipe/pipeline/matrix_io.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/scheduler.h>

namespace tilepipe::detail {

// The host fills these with plain handles, since it has the config only as a run-time value.
template <class A = MatrixHandle, class B = MatrixHandle, class D = MatrixHandle>
struct DenseParams {
  A a;  // [M, K]
  B b;  // [N, K]
  D d;  // [M, N]
  TileSchedule schedule;
  int k_tiles;
};

template <class Dense = DenseParams<>, class SFA = MatrixHandle, class SFB = MatrixHandle>
struct BlockScaledParams {
  SFA sfa;  // [K / 128, M]
  SFB sfb;  // [N / 128, K / 128]
  Dense dense;
};

template <class Tile, bool ByTma, Multicast Shared = Multicast{}>
using Source = Select<ByTma, TmaSource<Tile, Shared>, StridedSource<Tile>>;

template <GemmConfig C> struct GemmParts {
  static_assert(C.tma_operands || C.cluster().size() == 1,
                "Only TMA can multicast: use a cluster of 1.");
  static constexpr bool kOnlyTma = C.tma_operands && (C.tma_scales || !C.block_scaled());
  // A lone TMA thread needs few registers, and the block-scaled sums need all they can get.
  static constexpr int kMathRegisters = !C.tma_operands                ? 216
                                        : kOnlyTma && C.block_scaled() ? 240
                                                                       : 232;

  // Named, since g++ 12 fails on a call as the argument of an alias template.
  static constexpr ClusterShape kCluster = C.cluster();
  static constexpr Multicast kShareA = kCluster.along_n();
  static constexpr Multicast kShareB = kCluster.along_m();
  static constexpr Layout kA = C.a_layout();
  static constexpr Layout kB = C.b_layout();

  using In = FloatOf<C.input>;
  using Out = FloatOf<C.output>;
  using Math = Role<"math", RoleShape{2 * kWarpgroupThreads, kMathRegisters}>;
  using Load = Role<"load", RoleShape{kOnlyTma ? 1 : kWarpgroupThreads, 504 - 2 * kMathRegisters}>;
  using Team = ClusterRoles<kCluster, Math, Load>;
  using Tiles = PersistentTiles<C.tile_m, C.tile_n, kCluster>;
  using Output = Select<C.tma_output, TmaEpilogue<Out, Math, C.output_slots>, DirectEpilogue<Out>>;
  template <class Pipe> using Ring = Link<Team, Load, Pipe, Math, kCluster>;

  using Params =
      DenseParams<Source<SMemTile<In, kA>, C.tma_operands, kShareA>,
                  Source<SMemTile<In, kB>, C.tma_operands, kShareB>, typename Output::Sink>;
};

}  // namespace tilepipe::detail
