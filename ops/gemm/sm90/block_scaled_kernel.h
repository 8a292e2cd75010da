// D = (A * scales) * (B * scales)^T in FP8, with an f32 scale for each 1 x 128 of A and each
// 128 x 128 of B, or with none. Every 128 of K is added to the total in f32, in order along K.
//
// Persistent blocks: one warpgroup loads, and two multiply, so one's MMAs run while the other
// promotes. All that the tensor cores wait for between two chunks is that promotion: the next
// stage is opened, and the tile before is written, while MMAs run.
#pragma once

#include <tilepipe/ops/gemm/sm90/parts.h>
#include <tilepipe/pipeline/registers/register_math.h>
#include <tilepipe/pipeline/sm90/block_scaled_mma.h>

namespace tilepipe {

// For a config that `looks_ahead()`. `Custom` is an epilogue step of your own.
template <GemmConfig C, class Custom = NoStep> struct BlockScaledGemm {
  using Parts = detail::GemmParts<C, Custom>;
  using Queue = typename Parts::Queue;
  using Math = typename Parts::Math;
  using Ring = typename Parts::Ring;
  using Mma = BlockScaledMma<Ring>;
  static_assert(MmaRole<Mma>);
  using Chunks = detail::IndicesBelow<Mma::kChunks>;
  using Output = typename Parts::Output;
  // The totals can hold a finished tile until the next one's first promotion, unless it is gated.
  static constexpr bool kHolds = C.epilogue.gate == Gate::kNone;

  using Params = typename Parts::Params;
  struct Smem : Parts::IndexStorage {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Parts::kShape;

  // With another block's sums, or with -0, which changes no bit of what is added to it.
  TILEPIPE_DEVICE static void begin_total(typename Mma::Result& total, int chunk, const Params& p,
                                          const typename Parts::Work& work, int warp) {
    map(total.chunks[chunk], [](float /*written*/, Coord /*at*/) { return -0.0F; });
    if (work.resumes()) p.carry.template load_chunk<Math>(total, chunk, work.carry_slot(), warp);
  }

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, Queue queue,
                                       const Params& p, Smem& smem) {
    Mma mma(consumer);
    const int warp = consumer.warp();
    Output output(p.d, smem.slabs, warp);
    OutputPlace previous;  // Of the tile that the totals still hold, if `holding`.
    bool holding = false;

    for (const auto work : queue) {
      const Coord origin = work.origin();
      const int k_tiles = work.k_tiles();
      int block = detail::scale_index(work.k(Parts::step_of(work, 0)));
      // Without the shuffle, ptxas works it out again for every stage.
      const int direction = isa::shfl(Parts::step_of(work, 1) - Parts::step_of(work, 0), 0);
      const auto open = [&] {
        mma.open(consumer.acquire(), origin, block);
        block += direction;
      };
      const auto step = [&](int left, bool first) {
        detail::for_each_of(Chunks{}, [&](int chunk) __attribute__((always_inline)) {
          mma.issue(chunk);
          if (kHolds && first && holding) output.write_chunk(mma.result(), chunk, previous);
          if (C.carries && first) begin_total(mma.result(), chunk, p, work, warp);
          if (chunk == Mma::kChunks - 1 && left != 1) open();
          mma.promote(chunk, first && !C.carries);
        });
      };
      Parts::prefetch_addends(p, work, warp);
      open();
      step(k_tiles, true);
      TILEPIPE_NO_UNROLL
      for (int left = k_tiles - 1; left != 0; --left) step(left, false);

      if (work.suspends()) {
        p.carry.template store<Math>(mma.result(), work.carry_slot(), warp);
        holding = false;
        continue;
      }
      const auto out = Parts::outputs(p, mma.result(), work, warp);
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
    const auto team = Parts::Team::wire(ring);
    const Queue queue = Parts::queue(p, smem);
    team.run([&](typename Parts::Load) { Parts::load(ring.producer(), queue, p); },
             [&](Math) { multiply(ring.consumer(), queue, p, smem); });
  }
};

}  // namespace tilepipe
