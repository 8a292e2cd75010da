// D = A * B^T for a few tokens, where the time is that of streaming the weights B once.
//
// The weights fill the MMA's 64 rows, and the tokens are its columns, of which it can have as few
// as 8. To give every SM a share of the weights, a cluster's blocks each take a slice of K.
#pragma once

#include <tilepipe/ops/gemm/sm90/parts.h>
#include <tilepipe/pipeline/epilogue/cluster_sum.h>

namespace tilepipe {

// For `Schedule::kSwapped`. `Custom` is an epilogue step of your own, and `Operands` gives the
// payload, its sources and the MMA role.
template <GemmConfig C, class Custom = NoStep, class Operands = detail::GemmOperands<C>>
struct SwappedGemm {
  using Parts = detail::GemmParts<C, Custom, Operands>;
  using Queue = typename Parts::Queue;
  using Ring = typename Parts::Ring;
  using Mma = typename Parts::Mma;
  static_assert(MmaRole<Mma>);
  using Sum = ClusterSum<typename Parts::Team, typename Parts::Math, typename Mma::Result>;
  using Output = typename Parts::Output;

  using Params = typename Parts::Params;
  // The partial sums are a base, so that they take no room where K is not split.
  struct Smem : Sum::Storage, Parts::IndexStorage {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Parts::kShape;

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, Queue queue, Sum& sum,
                                       const Params& p, Smem& smem) {
    Mma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    wait_and_hold_next_kernel();
    for (const auto work : queue) {
      const int k_tiles = work.k_tiles();
      const auto place = [&](int k) { return work.stage(Parts::step_of(work, k)); };
      // The widest tile has no register to spare.
      if constexpr (C.tile_m * C.tile_n < 256 * 128)
        Parts::prefetch_addends(p, work, consumer.warp());
      mma.start(consumer.acquire(), place(0));
      TILEPIPE_NO_UNROLL
      for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire(), place(k));
      auto& accumulator = mma.finish();
      if (sum.add(accumulator, consumer.warp()))
        output.write(Parts::outputs(p, accumulator, work, consumer.warp()));
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Operands::prefetch(p);
    Ring ring(smem.ring, "operands");
    Sum sum(smem);
    const auto team = Parts::Team::wire_early(ring, sum);
    const Queue queue = Parts::queue(p, smem);
    team.run([&](typename Parts::Load) { Parts::load_early(ring.producer(), queue, p); },
             [&](typename Parts::Math) { multiply(ring.consumer(), queue, sum, p, smem); });
  }
};

}  // namespace tilepipe
