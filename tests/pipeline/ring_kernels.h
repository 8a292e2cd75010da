// Kernels that make the barriers' and the rings' calls, and write down what they see.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::testing {

// Appends numbers to a row of a matrix.
class Log {
 public:
  constexpr Log(const GlobalMatrix<i32>& matrix, int row) : next_(matrix(row, 0)) {}

  template <class... Values> TILEPIPE_DEVICE void add(Values... values) {
    ((next_.store(static_cast<i32>(values)), next_ = next_ + 1), ...);
  }

 private:
  GlobalPtr<i32> next_;
};

inline constexpr Layout kBytes64 = Layout::row_major(1, 16);
inline constexpr Layout kBytes32 = Layout::row_major(1, 8);

struct BarrierCalls {
  using Long = SMemTileArray<i32, kBytes64, 1>;
  using Short = SMemTileArray<i32, kBytes32, 1>;
  struct Params {
    TmaSource<Long::Tile> first;
    TmaSource<Short::Tile> second;
    GlobalMatrix<i32> log;  // A row for each block.
  };
  struct Smem {
    Long::Storage first;
    Short::Storage second;
    SMemArray<SharedMemBarrier, 3>::Storage barriers;
  };
  static constexpr BlockShape kShape{.threads = kWarpThreads, .cluster = 2};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const MbarPtr bytes = smem.barriers.view()[0];
    const MbarPtr counted = smem.barriers.view()[1];
    const MbarPtr remote = smem.barriers.view()[2];
    const int rank = isa::block_index();
    const bool leads = isa::thread_index() == 0;
    if (leads) {
      bytes->init();
      counted->init(kWarpThreads + 3);
      remote->init(1);
      isa::fence_mbarrier_init();
    }
    isa::sync_cluster();

    Log log(p.log, rank);
    const Long::Tile first = smem.first.view()[0];
    const Short::Tile second = smem.second.view()[0];
    counted->arrive();
    isa::sync_warp();
    if (leads) {
      bytes->wait(1);
      log.add(bytes->try_wait(1), bytes->try_wait(0));
      bytes->expect_bytes(96);
      p.first.at(0, 0).start_tma(first, bytes);
      log.add(bytes->try_wait(0));
      p.second.at(0, 16).start_tma(second, bytes);
      bytes->wait();
      log.add(bytes->try_wait(0), bytes->try_wait(1), first(15).load(), second(7).load());
      log.add(counted->try_wait(0));
      remote->arrive_and_expect_bytes(64, 1 - rank, false);
      remote->arrive_and_expect_bytes(32, 1 - rank, true);
    }
    isa::sync_cluster();
    if (leads) {
      counted->arrive_cluster(1 - rank, 3);
      counted->wait(0);
      log.add(remote->try_wait(0));
      isa::fence_proxy_async();
      p.second.at(0, 8 * rank).start_tma(second, remote);
      remote->wait(0);
      log.add(second(0).load());
    }
    isa::sync_cluster();
  }
};

// Five messages go round a ring of two, each through other calls.
struct RingWalk {
  using Ring = ProducerConsumerPipeline<2>;
  using Slots = SMemArray<i32, 2>;
  struct Params {
    GlobalMatrix<i32> log;  // The producer's row, and the consumer's.
  };
  struct Smem {
    SMemArray<SharedMemBarrier, 4>::Storage barriers;
    Slots::Storage slots;
  };
  static constexpr BlockShape kShape{.threads = 2 * kWarpThreads};

  TILEPIPE_DEVICE static void produce(Ring ring, Slots slots, Log log) {
    const auto note = [&] { log.add(ring.producer_stage(), ring.producer_phase()); };
    const auto send = [&](u32 index, MbarPtr full, i32 message) {
      slots[static_cast<int>(index)].store(message);
      full->arrive();
    };
    note();
    log.add(ring.try_wait_consumer(), ring.try_wait_producer());
    {
      const auto stage = ring.produce();
      send(stage.index(), stage.mbar(), 10);
    }
    note();
    auto stage = ring.acquire_producer();
    send(stage.index(), stage.mbar(), 11);
    stage.release();
    note();
    ring.wait_consumer_if_needed(ring.try_wait_consumer());
    send(ring.producer_stage(), ring.producer_mbar(ring.producer_stage()), 12);
    ring.producer_step();
    note();
    ring.wait_consumer();
    send(ring.producer_stage(), ring.producer_mbar(ring.producer_stage()), 13);
    ring.producer_step();
    note();
    // These wait for each of the consumer's signals.
    for (int i = 0; i < 3; ++i) ring.producer_signal_and_step();
    log.add(ring.consumer_stage(), ring.consumer_phase());
  }

  TILEPIPE_DEVICE static void consume(Ring ring, Slots slots, Log log) {
    const auto note = [&](u32 index) {
      log.add(ring.consumer_stage(), ring.consumer_phase(), slots[static_cast<int>(index)].load());
    };
    {
      const auto stage = ring.consume();
      note(stage.index());
    }
    {
      const auto stage = ring.consume_explicit();
      note(stage.index());
      stage.arrive();
    }
    auto stage = ring.acquire_consumer();
    note(stage.index());
    stage.release_without_signal();
    ring.consumer_mbar(0)->arrive();
    ring.wait_producer_if_needed(ring.try_wait_producer());
    auto first_owner = ring.acquire_consumer();
    auto second_owner = detail::move(first_owner);
    note(second_owner.index());
    second_owner.release();
    log.add(ring.consumer_stage(), ring.consumer_phase());
    ring.consumer_signal_and_step();
    log.add(ring.consumer_stage());
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const Ring ring(smem.barriers.view().ptr);
    if (isa::thread_index() == 0) {
      ring.init_mbars(1, 1);
      isa::fence_mbarrier_init();
    }
    isa::sync_block();
    if (isa::thread_index() == 0) produce(ring, smem.slots.view(), {p.log, 0});
    if (isa::thread_index() == kWarpThreads) consume(ring, smem.slots.view(), {p.log, 1});
  }
};

// A bare pipeline with the counts and the bytes given by hand. Row r of the input holds A, B and
// their scales for tile r.
struct ExpertStages {
  static constexpr int kGroups = 5;
  using Pipe =
      BlockScaledTilePipeline<i32, i32, i32, i32, kBytes64, kBytes64, kBytes32, kBytes32, 6, 3, 2>;
  struct Params {
    TmaSource<Pipe::ATile> operands;
    TmaSource<Pipe::SFATile> scales;
    GlobalMatrix<i32> log;  // The producer's row, and the consumer's.
  };
  struct Smem {
    Pipe::ATileArray::Storage a;
    Pipe::BTileArray::Storage b;
    Pipe::SFATileArray::Storage sfa;
    Pipe::SFBTileArray::Storage sfb;
    Pipe::BarrierArray::Storage barriers;
  };
  static constexpr BlockShape kShape{.threads = 2 * kWarpThreads};

  TILEPIPE_DEVICE static void produce(Pipe& pipe, const Params& p) {
    Log log(p.log, 0);
    for (int group = 0; group < kGroups; ++group) {
      BlockScaledInputProducer<Pipe> producer = pipe.producer();
      const bool ready = producer.try_acquire();
      if (group < Pipe::num_group_stages) log.add(ready, pipe.producer_stage());
      const auto stage = producer.acquire_if_needed(ready);
      stage.expect_bytes(2 * (64 + 64 + 32 + 32));
      for (int j = 0; j < 2; ++j) {
        const int row = 2 * group + j;
        const auto [a, b] = stage.get_tile(j);
        p.operands.at(row, 0).start_tma(a, stage.barrier());
        p.operands.at(row, 16).start_tma(b, stage.barrier());
        p.scales.at(row, 32).start_tma(stage.get_sfa_tile(j), stage.barrier());
        p.scales.at(row, 40).start_tma(stage.get_sfb_tile(j), stage.barrier());
      }
    }
    pipe.producer().drain();
    // The consumer wrote this before its last release, so without the drain it is a race.
    log.add(pipe.producer_stage(), p.log(1, 0).load());
  }

  TILEPIPE_DEVICE static void consume(Pipe& pipe, const Params& p) {
    Log log(p.log, 1);
    const auto note = [&](const Pipe::Consumer::Stage& stage) {
      log.add(stage.stage(), pipe.consumer_stage());
      for (int j = 0; j < 2; ++j) {
        const auto [sfa, sfb] = stage.get_sf_tile(j);
        log.add(stage.get_a_tile(j)(0).load(), stage.get_b_tile(j)(0).load(), sfa(0).load(),
                sfb(0).load());
      }
    };
    BlockScaledInputConsumer<Pipe> consumer = pipe.consumer();
    log.add(kGroups);
    auto held = consumer.acquire();
    note(held);
    auto next = consumer.acquire_if_needed(consumer.try_acquire());
    note(next);
    held = detail::move(next);
    auto third = consumer.acquire();
    note(third);
    log.add(third.get_a_tile(1).ptr.address == pipe.a_tiles[5].ptr.address);
    held.release();
    const MbarPtr empty = third.mbar();
    third.release_without_signal();
    empty->arrive();
    note(consumer.acquire());
    note(consumer.acquire());
    log.add(consumer.try_acquire());
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Pipe pipe(smem.barriers.view(), smem.a.view(), smem.b.view(), smem.sfa.view(), smem.sfb.view());
    if (isa::thread_index() == 0) {
      Pipe::init_barriers(smem.barriers.view().ptr, 1, 1);
      isa::fence_mbarrier_init();
    }
    isa::sync_block();
    if (isa::thread_index() == 0) produce(pipe, p);
    if (isa::thread_index() == kWarpThreads) consume(pipe, p);
  }
};

// out = 2 * x + y, through three roles. TMA brings x, and the loading warps copy y. The result
// moves down and right, so that boxes hang over all four edges.
struct ThreeRoles {
  static constexpr int kShift = 4;
  static constexpr Layout kTile = k_major<i32>(16, 32);
  static constexpr Layout kThreads = Layout::row_major(8, 8);
  using Tile = SMemTile<i32, kTile>;
  using Load = Role<"load", RoleShape{.threads = 64}>;
  using Work = Role<"work", RoleShape{.threads = 64}>;
  using Store = Role<"store", RoleShape{.threads = 1}>;
  using Team = Roles<Store, Load, Work>;
  using In = Link<Team, Load, InputTilePipeline<Payload<Tile, Tile>, 2>, Work>;
  using Out = Link<Team, Work, InputTilePipeline<Payload<Tile>, 1>, Store>;
  using Tiles = PersistentTiles<16, 32>;

  struct Params {
    TmaSource<Tile> x;
    TmaSink<Tile> out;
    StridedSource<Tile> y;
    TileSchedule schedule;
  };
  struct Smem {
    In::Storage in;
    Out::Storage out;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void load(In::Producer producer, const Params& p) {
    for (const auto tile : Tiles(p.schedule)) {
      const auto [row, col] = tile.origin() + Coord{-kShift, -kShift};
      producer.acquire().load(p.x.at(row, col), p.y.at(row, col));
    }
  }

  TILEPIPE_DEVICE static void work(In::Consumer consumer, Out::Producer producer, int thread,
                                   const Params& p) {
    for ([[maybe_unused]] const auto tile : Tiles(p.schedule)) {
      const auto from = consumer.acquire();
      auto to = producer.acquire();
      const auto [x, y] = from.tiles();
      const auto mine = [&](auto view) { return view.template distribute<kThreads>(thread); };
      for (int i = 0; i < Tile::kSize / Work::kThreads; ++i) {
        mine(to.tile<0>())(i).store(2 * mine(x)(i).load() + mine(y)(i).load());
      }
      to.commit();
    }
  }

  TILEPIPE_DEVICE static void store(Out::Consumer consumer, const Params& p) {
    for (const auto tile : Tiles(p.schedule)) {
      const auto stage = consumer.acquire();
      p.out.store(stage.tile<0>(), tile.origin().row, tile.origin().col);
      p.out.wait_read();
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    In in(smem.in, "in");
    Out out(smem.out, "out");
    Team::wire(in, out).run([&](Load) { load(in.producer(), p); },
                            [&](Work w) { work(in.consumer(), out.producer(), w.thread(), p); },
                            [&](Store) { store(out.consumer(), p); });
  }
};

// Counts the visits to each tile, those past the edge included.
struct VisitTiles {
  static constexpr ClusterShape kCluster{2, 2};
  using Tiles = PersistentTiles<16, 8, kCluster>;
  struct Params {
    GlobalMatrix<u32> visits;
    TileSchedule schedule;
  };
  struct Smem {};
  static constexpr BlockShape kShape{.threads = 1, .cluster = kCluster.size()};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    for (const auto tile : Tiles(p.schedule)) {
      isa::atom_add_relaxed(p.visits(tile.origin().row / 16, tile.origin().col / 8), 1);
    }
  }
};

}  // namespace tilepipe::testing
