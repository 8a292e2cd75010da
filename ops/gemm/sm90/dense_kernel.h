// D = A * B^T, one tile after another: plain, batched or grouped, with any epilogue.
//
// Persistent blocks: one warpgroup loads, and two multiply. A finished tile waits in registers and
// leaves slab by slab while the next one's MMAs run, so the tensor cores never wait for a store.
#pragma once

#include <tilepipe/ops/gemm/sm90/parts.h>

namespace tilepipe {

// For `Schedule::kCooperative`. `Custom` is an epilogue step of your own.
template <GemmConfig C, class Custom = NoStep> struct DenseGemm {
  using Parts = detail::GemmParts<C, Custom>;
  using Queue = typename Parts::Queue;
  using Math = typename Parts::Math;
  using Ring = typename Parts::Ring;
  using Mma = typename Parts::Mma;
  static_assert(MmaRole<Mma>);
  using Output = typename Parts::Output;
  using Previous =
      DeferredTile<Output, typename Parts::template OutputTile<typename Mma::Result>, C.defers()>;
  static constexpr bool kPreloads = C.preloads();
  static constexpr DType kAddend = C.epilogue.addend_type();
  using Addend =
      detail::Select<kPreloads, PreloadedInput<FloatOf<kAddend>, typename Mma::Result>, NoStep>;

  using Params = typename Parts::Params;
  struct Smem : Parts::IndexStorage {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Parts::kShape;

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, Queue queue,
                                       const Params& p, Smem& smem) {
    Mma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    Previous previous(output);
    const int warp = consumer.warp();

    for (const auto work : queue) {
      const int k_tiles = work.k_tiles();
      const auto place = [&](int k) { return work.stage(Parts::step_of(work, k)); };
      const auto add = [&](int k) { mma.add(Parts::acquire(consumer, work, k), place(k)); };
      if constexpr (C.carries) {
        if (work.resumes()) p.carry.template load<Math>(mma.result(), work.carry_slot(), warp);
        mma.resume(consumer.acquire(), work.resumes());
      } else {
        mma.start(Parts::acquire(consumer, work, 0), place(0));
      }
      Addend addend;
      if constexpr (!kPreloads) Parts::prefetch_addends(p, work, warp);
      TILEPIPE_UNROLL
      for (int slab = 0; slab < Previous::kSlabs; ++slab) {
        if (1 + slab < k_tiles) add(1 + slab);
        previous.write_slab(slab);
        if constexpr (kPreloads)
          addend.load_slab(C.epilogue.c.present ? p.epilogue.c : p.epilogue.residual, work.place(),
                           warp, slab);
      }
      TILEPIPE_NO_UNROLL
      for (int left = max_of(k_tiles - 1 - Previous::kSlabs, 0); left != 0; --left)
        add(k_tiles - left);
      auto& sums = mma.finish();
      if (work.suspends()) {
        p.carry.template store<Math>(sums, work.carry_slot(), warp);
        previous.hold_nothing();
      } else {
        previous.hold(Parts::outputs(p, sums, work, warp, addend));
      }
    }
    previous.finish();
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
