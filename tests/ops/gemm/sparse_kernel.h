// A sparse product wired by hand from the public pieces, with stages that are groups of two.
#pragma once

#include <tilepipe/pipeline/epilogue/epilogue.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/sm90/sparse_mma.h>

namespace tilepipe::testing {

struct OwnSparseGemm {
  static constexpr Layout kValues = k_major<f16>(64, 32, 64);
  static constexpr Layout kB = k_major<f16>(64, 64);
  using Meta = MetadataSource<f16, 64, 64, MetadataWay::kNatural>;
  using Pipe = SparseTilePipeline<f16, f16, Meta::Element, kValues, kB, Meta::kLayout, 4, 2, 2>;
  using Load = Role<"load", RoleShape{1}>;
  using Math = Role<"math", RoleShape{kWarpgroupThreads}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, Pipe, Math>;
  using Output = DirectEpilogue<float>;

  struct Params {
    TmaSource<Pipe::ATile> values;
    TmaSource<Pipe::BTile> b;
    Meta meta;
    Output::Sink d;
  };
  struct Smem {
    Ring::Storage ring;
    Output::Storage slabs;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static int members(const Params& p, int k) { return k + 64 < p.b.cols ? 2 : 1; }

  TILEPIPE_DEVICE static void load(Ring::Producer producer, const Params& p) {
    for (int k = 0; k < p.b.cols; k += 128) {
      auto stage = producer.acquire();
      for (int j = 0, at = k; j < members(p, k); ++j, at += 64)
        stage.add(j, p.values.at(0, at / 2), p.b.at(0, at), p.meta.at(0, at));
      stage.commit();
    }
  }

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, const Params& p, Smem& smem) {
    const auto place = [&](int k) { return StagePlace{{}, k, {p.d.rows, p.d.cols}, p.b.cols}; };
    SparseMma mma(consumer);
    mma.start(consumer.acquire(), place(0), members(p, 0));
    for (int k = 128; k < p.b.cols; k += 128) mma.add(consumer.acquire(), place(k), members(p, k));
    Output(p.d, smem.slabs, consumer.warp()).write(mma.finish(), Coord{});
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};

}  // namespace tilepipe::testing
