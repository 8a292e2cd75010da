// D = A * B^T, one tile after another: plain, batched or grouped, with any epilogue.
//
// Persistent blocks: one warpgroup loads, and two multiply. A finished tile waits in registers and
// leaves slab by slab while the next one's MMAs run, so the tensor cores never wait for a store.
#pragma once

#include <tilepipe/ops/gemm/sm90/parts.h>

namespace tilepipe {

template <GemmConfig C, class Custom = NoStep> struct DenseGemm {
  using Parts = detail::GemmParts<C, Custom>;
  using Ring = typename Parts::Ring;
  using Mma = typename Parts::Mma;
  static_assert(MmaRole<Mma>);
  using Output = typename Parts::Output;
  using Previous =
      DeferredTile<Output, typename Parts::template OutputTile<typename Mma::Result>, C.defers()>;

  using Params = typename Parts::Params;
  struct Smem {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Parts::kShape;

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, const Params& p,
                                       Smem& smem) {
    Mma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    Previous previous(output);

    for (const auto work : typename Parts::Queue(p.schedule)) {
      const int k_tiles = work.k_tiles();
      const auto add = [&](int k) { mma.add(Parts::acquire(consumer, work, k), work.stage(k)); };
      mma.start(Parts::acquire(consumer, work, 0), work.stage(0));
      TILEPIPE_UNROLL
      for (int slab = 0; slab < Previous::kSlabs; ++slab) {
        if (1 + slab < k_tiles) add(1 + slab);
        previous.write_slab(slab);
      }
      TILEPIPE_NO_UNROLL
      for (int k = 1 + Previous::kSlabs; k < k_tiles; ++k) add(k);
      previous.hold(Parts::outputs(p, mma.finish(), work, consumer.warp()));
    }
    previous.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Parts::Operands::prefetch(p);
    Ring ring(smem.ring, "operands");
    Parts::Team::wire(ring).run([&](typename Parts::Load) { Parts::load(ring.producer(), p); },
                                [&](typename Parts::Math) { multiply(ring.consumer(), p, smem); });
  }
};

}  // namespace tilepipe
