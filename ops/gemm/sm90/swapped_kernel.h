// D = A * B^T for a few tokens, where the time is that of streaming the weights B once.
//
// The weights fill the MMA's 64 rows, and the tokens are its columns, of which it can have as few
// as 8. To give every SM a share of the weights, a cluster's blocks each take a slice of K.
#pragma once

#include <tilepipe/ops/gemm/sm90/parts.h>
#include <tilepipe/pipeline/epilogue/cluster_sum.h>
#include <tilepipe/pipeline/load/early_loader.h>

namespace tilepipe {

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
  struct Smem : Sum::Storage {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Parts::kShape;

  TILEPIPE_DEVICE static void load(typename Ring::Producer producer, const Params& p) {
    Parts::allow_padding();
    EarlyLoader<Ring, Operands::kWeightTiles> loader(producer);
    if (p.constant_weights) {
      const auto work = Queue(p.schedule).begin();
      for (int step = 0; step < work.k_tiles() && loader.has_room(); ++step)
        loader.preload(Operands::boxes(p, work, work.origin(), work.k(step)));
    }
    wait_for_previous_kernel();
    for (const auto work : Queue(p.schedule)) {
      const Coord origin = work.origin();
      for (int step = 0; step < work.k_tiles(); ++step)
        loader.load(Operands::boxes(p, work, origin, work.k(step)));
    }
  }

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, Sum& sum, const Params& p,
                                       Smem& smem) {
    Mma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    wait_for_previous_kernel();
    for (const auto work : Queue(p.schedule)) {
      const int k_tiles = work.k_tiles();
      mma.start(consumer.acquire(), work.stage(0));
      TILEPIPE_NO_UNROLL
      for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire(), work.stage(k));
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
    Parts::Team::wire_early(ring, sum).run(
        [&](typename Parts::Load) { load(ring.producer(), p); },
        [&](typename Parts::Math) { multiply(ring.consumer(), sum, p, smem); });
  }
};

}  // namespace tilepipe
