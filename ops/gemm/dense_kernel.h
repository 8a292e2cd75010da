// D = A * B^T in bf16 or f16, summed in f32 in order along K.
//
// Persistent blocks: one warpgroup loads, and two multiply. A finished tile waits in registers and
// leaves slab by slab while the next one's MMAs run, so the tensor cores never wait for a store.
#pragma once

#include <tilepipe/ops/gemm/parts.h>
#include <tilepipe/pipeline/dense_mma.h>

namespace tilepipe {

template <GemmConfig C> struct DenseGemm {
  using Parts = detail::GemmParts<C>;
  using In = typename Parts::In;
  using Tiles = typename Parts::Tiles;
  using Output = typename Parts::Output;
  using Ring = typename Parts::template Ring<
      TilePipeline<In, In, Parts::kA, Parts::kB, C.stages, C.stages, 1>>;
  using Mma = DenseMma<Ring>;

  using Params = typename Parts::Params;
  struct Smem {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Parts::Team::kShape;

  TILEPIPE_DEVICE static void load(typename Ring::Producer producer, const Params& p) {
    constexpr int kTileK = C.tile_k();
    for (const auto tile : Tiles(p.schedule)) {
      const Coord origin = tile.origin();
      for (int k = 0; k < p.k_tiles * kTileK; k += kTileK) {
        producer.acquire().load(p.a.at(origin.row, k), p.b.at(origin.col, k));
      }
    }
  }

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, const Params& p,
                                       Smem& smem) {
    Mma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    // Direct stores need the registers that a held tile would take.
    DeferredTile<Output, typename Mma::Result, C.tma_output && size_of(C.output) == 2> previous(
        output);
    constexpr int kSlabs = decltype(previous)::kSlabs;

    for (const auto tile : Tiles(p.schedule)) {
      mma.start(consumer.acquire());
      TILEPIPE_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (1 + slab < p.k_tiles) mma.add(consumer.acquire());
        previous.write_slab(slab);
      }
      const Coord origin = tile.origin();
      TILEPIPE_NO_UNROLL
      for (int k = 1 + kSlabs; k < p.k_tiles; ++k) mma.add(consumer.acquire());
      previous.hold(mma.finish(), origin);
    }
    previous.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    prefetch(p.a, p.b, p.d);
    Ring ring(smem.ring, "operands");
    Parts::Team::wire(ring).run([&](typename Parts::Load) { load(ring.producer(), p); },
                                [&](typename Parts::Math) { multiply(ring.consumer(), p, smem); });
  }
};

}  // namespace tilepipe
