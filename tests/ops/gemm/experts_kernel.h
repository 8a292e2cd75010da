// A user's own kernel, from the parts that the built-in ones are made of.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::testing {

struct Experts {
  static constexpr WorkShape kWork{.tile_m = 64, .tile_n = 64, .grouping = Grouping::kRows};
  static constexpr Layout kTile = k_major<bf16>(64, 64);
  using Math = Role<"math", RoleShape{128}>;
  using Load = Role<"load", RoleShape{1}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, TilePipeline<bf16, bf16, kTile, kTile, 2, 2, 1>, Math>;
  using Output = TmaEpilogue<bf16, Math, 2, kWork.clips_rows()>;

  struct Params {
    TmaSource<Ring::ATile> a;
    TmaSource<Ring::BTile> b;
    Output::Sink d;
    WorkSchedule schedule;
    Bias<bf16> bias;
    RowScales weights;
  };
  struct Smem {
    Output::Storage slabs;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void load(Ring::Producer producer, const Params& p) {
    for (const auto work : WorkQueue<kWork>(p.schedule)) {
      const auto [m, n] = work.origin();
      for (int step = 0; step < work.k_tiles(); ++step)
        producer.acquire().load(p.a.at(m, work.k(step)), p.b.at(n, work.k(step), work.b_batch()));
    }
  }

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, const Params& p, Smem& smem) {
    DenseMma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    for (const auto work : WorkQueue<kWork>(p.schedule)) {
      mma.start(consumer.acquire());
      for (int step = 1; step < work.k_tiles(); ++step) mma.add(consumer.acquire());
      const auto sums = outputs_of(mma.finish(), work.place(), consumer.warp());
      const auto square = [](float x) { return x * x; };
      output.write(apply_steps(sums, p.bias, Relu{}, square, p.weights));
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};

}  // namespace tilepipe::testing
