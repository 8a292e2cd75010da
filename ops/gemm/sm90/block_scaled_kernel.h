// D = (A * scales) * (B * scales)^T in FP8, with an f32 scale for each 1 x 128 of A and each
// 128 x 128 of B, or with none. Every 128 of K is added to the total in f32, in order along K.
//
// Persistent blocks: one warpgroup loads, and two multiply, so one's MMAs run while the other
// promotes. All that the tensor cores wait for between two chunks is that promotion: the next
// stage is opened, and the tile before is written, while MMAs run.
#pragma once

#include <tilepipe/ops/gemm/sm90/parts.h>
#include <tilepipe/pipeline/sm90/block_scaled_mma.h>

namespace tilepipe {

template <GemmConfig C, class Custom = NoStep> struct BlockScaledGemm {
  using Parts = detail::GemmParts<C, Custom>;
  using Ring = typename Parts::Ring;
  using Mma = BlockScaledMma<Ring>;
  static_assert(MmaRole<Mma>);
  using Output = typename Parts::Output;
  // The totals can hold a finished tile until the next one's first promotion, unless it is gated.
  static constexpr bool kHolds = C.epilogue.gate == Gate::kNone;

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
    OutputPlace previous;  // Of the tile that the totals still hold, if `holding`.
    bool holding = false;

    for (const auto work : typename Parts::Queue(p.schedule)) {
      const Coord origin = work.origin();
      const int k_tiles = work.k_tiles();
      const auto open = [&](int k) {
        mma.open(consumer.acquire(), origin, detail::scale_index(work.k(k)));
      };
      const auto step = [&](int k, bool first) {
        TILEPIPE_UNROLL
        for (int chunk = 0; chunk < Mma::kChunks; ++chunk) {
          mma.issue(chunk);
          if (kHolds && first && holding) output.write_chunk(mma.result(), chunk, previous);
          if (chunk == Mma::kChunks - 1 && k + 1 < k_tiles) open(k + 1);
          mma.promote(chunk, first);
        }
      };
      open(0);
      step(0, true);
      TILEPIPE_NO_UNROLL
      for (int k = 1; k < k_tiles; ++k) step(k, false);

      const auto out = Parts::outputs(p, mma.result(), work, consumer.warp());
      if constexpr (kHolds) {
        mma.result() = out.values;
        previous = out.place;
        holding = true;
      } else {
        output.write(out);
      }
    }
    if (holding) output.write(mma.result(), previous);
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Parts::Operands::prefetch(p);
    Ring ring(smem.ring, "operands");
    Parts::Team::wire(ring).run([&](typename Parts::Load) { Parts::load(ring.producer(), p); },
                                [&](typename Parts::Math) { multiply(ring.consumer(), p, smem); });
  }
};

}  // namespace tilepipe
