// What the SM100 and SM120 GEMM kernels share: their parameters, pipeline, schedule and load role.
// Each adds its own MMA role. Not part of the public interface.
#pragma once

#include <tilepipe/ops/blackwell/config.h>
#include <tilepipe/ops/blackwell/device/scale_and_bias.h>
#include <tilepipe/ops/blackwell/device/scale_source.h>
#include <tilepipe/ops/blackwell/device/spread_source.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/scheduler.h>

namespace tilepipe::detail {

// The host fills this with plain handles, since it has the config only as a run-time value.
template <class A = MatrixHandle, class B = MatrixHandle, class SFA = ScaleHandle<>,
          class SFB = ScaleHandle<>, class D = MatrixHandle>
struct BlackwellParams {
  A a;  // [M, K]
  B b;  // [N, K]
  SFA sfa;
  SFB sfb;
  D d;  // [M, N]
  ScaleAndBias scale_and_bias;
  TileSchedule schedule;
  int k_tiles;  // At least 1.
};

template <BlackwellConfig C> struct BlackwellParts {
  // Named, since g++ 12 fails on a call as the argument of an alias template.
  static constexpr Layout kA = C.a_layout();
  static constexpr Layout kB = C.b_layout();
  static constexpr Layout kScalesA = C.sfa_layout();
  static constexpr Layout kScalesB = C.sfb_layout();
  static constexpr Layout kSlab = C.output_layout();
  static constexpr bool kScaled = C.block_scaled();
  // The load role's.
  static constexpr int kLoadThreads = C.only_tma_loads() ? 1 : kWarpgroupThreads;

  using A = Select<C.a == DType::kE2m1, u8, FloatOf<C.a>>;
  using B = Select<C.b == DType::kE2m1, u8, FloatOf<C.b>>;
  using Scale = Select<C.scale_type() == DType::kUe4m3, ue4m3, ue8m0>;
  using Out = FloatOf<C.output>;
  using Tiles = PersistentTiles<C.tile_m, C.tile_n>;
  using Pipe = Select<kScaled,
                      BlockScaledTilePipeline<A, B, Scale, Scale, kA, kB, kScalesA, kScalesB,
                                              C.stages, C.stages, 1>,
                      TilePipeline<A, B, kA, kB, C.stages, C.stages, 1>>;

  template <class Tile>
  using Spread = Select<C.tma_operands, TmaSpreadSource<Tile>, StridedSpreadSource<Tile>>;
  template <class Tile>
  using Values = Select<C.spread_fp4 && kSame<typename Tile::Element, u8>, Spread<Tile>,
                        Select<C.tma_operands, TmaSource<Tile>, StridedSource<Tile>>>;
  template <class Tile> using Scales = Select<C.tma_scales, TmaScales<Tile>, GatheredScales<Tile>>;
  using Sink = Select<C.tma_output, TmaSink<SMemTile<Out, kSlab>>, GlobalMatrix<Out>>;
  using Params =
      BlackwellParams<Values<SMemTile<A, kA>>, Values<SMemTile<B, kB>>,
                      Scales<SMemTile<Scale, kScalesA>>, Scales<SMemTile<Scale, kScalesB>>, Sink>;

  // Every thread calls it, before wiring.
  TILEPIPE_DEVICE static void prefetch(const Params& p) {
    if constexpr (kScaled) {
      tilepipe::prefetch(p.a, p.b, p.sfa, p.sfb, p.d);
    } else {
      tilepipe::prefetch(p.a, p.b, p.d);
    }
  }

  template <class Producer> TILEPIPE_DEVICE static void load(Producer producer, const Params& p) {
    constexpr int kColsA = C.columns(C.a);
    constexpr int kColsB = C.columns(C.b);
    constexpr int kScales = C.scales_per_row();
    for (const auto tile : Tiles(p.schedule)) {
      const auto [m, n] = tile.origin();
      for (int k = 0; k < p.k_tiles; ++k) {
        if constexpr (kScaled) {
          producer.acquire().load(p.a.at(m, k * kColsA), p.b.at(n, k * kColsB),
                                  p.sfa.at(m, k * kScales), p.sfb.at(n, k * kScales));
        } else {
          producer.acquire().load(p.a.at(m, k * kColsA), p.b.at(n, k * kColsB));
        }
      }
    }
  }
};

}  // namespace tilepipe::detail
