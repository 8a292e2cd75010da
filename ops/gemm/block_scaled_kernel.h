// D = (A * scales) * (B * scales)^T in e4m3, with an f32 scale for each 1 x 128 of A and each
// 128 x 128 of B. Every 128 of K is added to the total in f32, in order along K.
//
// Persistent blocks: one warpgroup loads, and two multiply, so one's MMAs run while the other
// promotes. All that the tensor cores wait for between two chunks is that promotion: the next
// stage is opened, and the tile before is written, while MMAs run.
#pragma once

#include <tilepipe/ops/gemm/parts.h>
#include <tilepipe/pipeline/block_scaled_mma.h>

namespace tilepipe {

template <GemmConfig C> struct BlockScaledGemm {
  using Parts = detail::GemmParts<C>;
  using Tiles = typename Parts::Tiles;
  using Output = typename Parts::Output;
  static constexpr Layout kScalesA = a_scale_layout(C.tile_m);
  static constexpr Layout kScalesB = b_scale_layout(C.tile_n);
  using Ring = typename Parts::template Ring<BlockScaledTilePipeline<
      e4m3, e4m3, float, float, Parts::kA, Parts::kB, kScalesA, kScalesB, C.stages, C.stages, 1>>;
  using Mma = BlockScaledMma<Ring>;

  using Params = detail::BlockScaledParams<typename Parts::Params,
                                           detail::Source<typename Ring::SFATile, C.tma_scales>,
                                           detail::Source<typename Ring::SFBTile, C.tma_scales>>;
  struct Smem {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Parts::Team::kShape;

  TILEPIPE_DEVICE static void load(typename Ring::Producer producer, const Params& p) {
    for (const auto tile : Tiles(p.dense.schedule)) {
      const auto [m, n] = tile.origin();
      for (int k = 0; k < p.dense.k_tiles * kScaleBlock; k += kScaleBlock) {
        producer.acquire().load(p.dense.a.at(m, k), p.dense.b.at(n, k), a_scales_at(p.sfa, m, k),
                                b_scales_at(p.sfb, n, k));
      }
    }
  }

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, const Params& p,
                                       Smem& smem) {
    const int k_tiles = p.dense.k_tiles;
    Mma mma(consumer);
    Output output(p.dense.d, smem.slabs, consumer.warp());
    Coord origin;
    Coord previous;  // Of the tile that the totals still hold, if `holding`.
    bool holding = false;

    const auto step = [&](int k, bool first) {
      TILEPIPE_UNROLL
      for (int chunk = 0; chunk < Mma::kChunks; ++chunk) {
        mma.issue(chunk);
        if (first && holding) output.write_chunk(mma.result(), chunk, previous);
        if (chunk == Mma::kChunks - 1 && k + 1 < k_tiles)
          mma.open(consumer.acquire(), origin, k + 1);
        mma.promote(chunk, first);
      }
    };
    for (const auto tile : Tiles(p.dense.schedule)) {
      origin = tile.origin();
      mma.open(consumer.acquire(), origin, 0);
      step(0, true);
      TILEPIPE_NO_UNROLL
      for (int k = 1; k < k_tiles; ++k) step(k, false);
      previous = origin;
      holding = true;
    }
    if (holding) output.write(mma.result(), previous);
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    prefetch(p.dense.a, p.dense.b, p.sfa, p.sfb, p.dense.d);
    Ring ring(smem.ring, "operands");
    Parts::Team::wire(ring).run([&](typename Parts::Load) { load(ring.producer(), p); },
                                [&](typename Parts::Math) { multiply(ring.consumer(), p, smem); });
  }
};

}  // namespace tilepipe
