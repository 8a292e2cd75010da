// A product whose sums so far are written out after every stage, from warps with awkward tiles.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/sm120/warp_mma.h>

namespace tilepipe::testing {

template <EmitterConfig C, class TypeA, class TypeB> struct RunningSums {
  static constexpr EmitterConfig kConfig = C;
  static constexpr int kScales = 4;  // Of a row, in a stage.
  static constexpr Layout kA = k_major<TypeA>(C.tile_m(), C.chunk);
  static constexpr Layout kB = k_major<TypeB>(C.tile_n(), C.chunk);
  static constexpr Layout kAtom = scale_factor_layout(128, kScales);
  using A = SMemTile<TypeA, kA>;
  using B = SMemTile<TypeB, kB>;
  using Scales = SMemTile<ue8m0, kAtom>;
  using Tiles = detail::Select<C.is_blockscaled, Payload<A, B, Scales, Scales>, Payload<A, B>>;
  using Math = Role<"math", RoleShape{.threads = 128}>;
  using Load = Role<"load", RoleShape{.threads = 32}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Tiles, 2>, Math>;
  using Mma = WarpMma<Ring, C>;

  struct Params {
    TmaSource<A> a;
    TmaSource<B> b;
    StridedSource<Scales> sfa, sfb;
    GlobalMatrix<float> d;  // [stages, M, N]
    u32 shown;              // A bit for each stage after which the sums are written.
  };
  using Smem = typename Ring::Storage;
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void load(typename Ring::Producer producer, const Params& p) {
    for (int k = 0; k < p.d.batches; ++k) {
      if constexpr (C.is_blockscaled) {
        producer.acquire().load(p.a.at(0, k * C.chunk), p.b.at(0, k * C.chunk),
                                p.sfa.at(0, k * kScales), p.sfb.at(0, k * kScales));
      } else {
        producer.acquire().load(p.a.at(0, k * C.chunk), p.b.at(0, k * C.chunk));
      }
    }
  }

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, const Params& p) {
    Mma mma(consumer);
    mma.clear();
    TILEPIPE_NO_UNROLL
    for (int k = 0; k < p.d.batches; ++k) {
      mma.add(consumer.acquire());
      if ((p.shown >> k & 1) == 0) continue;
      mma.finish();  // A second one must add nothing.
      const auto& sums = mma.finish();
      TILEPIPE_UNROLL
      for (int i = 0; i < Mma::Result::kElements; ++i) {
        const Coord at = sums.coord(consumer.warp(), i);
        p.d(at.row, at.col, k).store(sums[i]);
      }
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p); });
  }
};

using OddWarps = RunningSums<EmitterConfig{.a_dtype = DType::kBf16,
                                           .b_dtype = DType::kBf16,
                                           .b_transposed = true,
                                           .warp_row_tiles = 48,
                                           .warp_col_tiles = 24,
                                           .chunk = 64},
                             bf16, bf16>;

inline constexpr EmitterConfig kSpreading{
    .warp_row_tiles = 48, .warp_col_tiles = 24, .chunk = 128, .spread_fp4 = true};
using SpreadFp4 =
    RunningSums<kSpreading.with(BlockScaleMmaConfig::mxfp8(DType::kE4m3, DType::kE2m1)), e4m3, u8>;

}  // namespace tilepipe::testing
