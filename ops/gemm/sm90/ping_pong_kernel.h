// D = A * B^T with two warpgroups that take whole tiles in turn. One's epilogue runs behind the
// other's MMAs, which pays where K is short or the epilogue has much to do.
#pragma once

#include <tilepipe/ops/gemm/sm90/parts.h>
#include <tilepipe/pipeline/turns.h>

namespace tilepipe {

// For `Schedule::kPingPong`. `Custom` is an epilogue step of your own.
template <GemmConfig C, class Custom = NoStep> struct PingPongGemm {
  using Parts = detail::GemmParts<C, Custom>;
  using Queue = typename Parts::Queue;
  using Ring = typename Parts::Ring;
  using Output = typename Parts::Output;

  using Params = typename Parts::Params;
  struct Smem : Parts::IndexStorage {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Parts::kShape;

  TILEPIPE_DEVICE static void multiply(typename Parts::Math role, typename Ring::Consumer consumer,
                                       Queue queue, const Params& p, Smem& smem) {
    DenseMma<Ring> mma(consumer);
    Output output(p.d, smem.slabs, role.warp, consumer.warp());
    TileTurns<typename Parts::Math> turns(role);

    for (const auto work : queue) {
      if (!turns.takes_tile(consumer, work.k_tiles())) continue;
      Parts::prefetch_addends(p, work, consumer.warp());
      turns.take();
      mma.start(consumer.acquire());
      TILEPIPE_NO_UNROLL
      for (int k = 1; k < work.k_tiles(); ++k) mma.add(consumer.acquire());
      turns.pass();
      output.write(Parts::outputs(p, mma.finish(), work, consumer.warp()));
    }
    turns.finish();
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Parts::Operands::prefetch(p);
    Ring ring(smem.ring, "operands");
    const auto team = Parts::Team::wire(ring);
    const Queue queue = Parts::queue(p, smem);
    team.run([&](typename Parts::Load) { Parts::load(ring.producer(), queue, p); },
             [&](typename Parts::Math role) { multiply(role, ring.consumer(), queue, p, smem); });
  }
};

}  // namespace tilepipe
