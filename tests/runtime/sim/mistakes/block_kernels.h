// Kernels whose blocks work together, in a cluster or through global memory.
#pragma once

#include "tests/runtime/sim/mistakes/params.h"

namespace tilepipe::mistakes {

// Block 1 signals a barrier of block 0, which has no use for the signal.
struct Signal : Defaults {
  struct Smem {
    SharedMemBarrier done;
  };
  static constexpr BlockShape kShape{.threads = 32, .cluster = 2};
  static constexpr int kBlocks = 2;
  static constexpr int kOutputs = 2;
  static double expected(int i) { return input(i); }

  static void run(const Params& p, Smem& smem) {
    const int block = isa::block_index();
    const bool leads = isa::thread_index() == 0;
    if (leads) smem.done.init();
    if (leads && !p.makes("no-init-fence")) isa::fence_mbarrier_init();
    if (p.makes("block-sync-for-cluster-sync")) {
      isa::sync_block();
    } else {
      isa::cluster_arrive_relaxed();
      // blame: cluster-arrive-twice
      p.makes("cluster-arrive-twice") ? isa::cluster_arrive() : isa::cluster_wait();
    }
    if (leads) (p.out + block).store(p.read(block));
    // blame: no-last-cluster-sync no-init-fence block-sync-for-cluster-sync rank-outside-cluster
    if (leads && block == 1) smem.done.arrive_cluster(p.makes("rank-outside-cluster") ? 2 : 0);
    // blame: waits-in-the-wrong-block
    if (p.makes("waits-in-the-wrong-block") && block == 1) smem.done.wait();
    // blame: waits-in-the-wrong-block
    if (!p.makes("no-last-cluster-sync")) isa::sync_cluster();
  }
};

// Each of two blocks writes into the other's shared memory, and then reads what it wrote there and
// what it got.
struct Exchange : Defaults {
  struct Smem {
    SMemArray<float, 64>::Storage inbox;
  };
  static constexpr BlockShape kShape{.threads = 64, .cluster = 2};
  static constexpr int kBlocks = 2;
  static constexpr int kOutputs = 128;
  static double expected(int i) { return 10 * input(i ^ 64) + input(i); }

  static void run(const Params& p, Smem& smem) {
    const int index = isa::block_index() * 64 + isa::thread_index();
    const SharedPtr<float> mine = smem.inbox.view()[isa::thread_index()];
    const ClusterPtr<float> theirs = mine.in_block(1 - isa::block_index());
    if (!p.makes("peer-may-not-have-started")) isa::sync_cluster();
    // blame: no-cluster-sync relaxed-arrive peer-may-not-have-started
    theirs.store(p.read(index));
    if (!p.makes("no-cluster-sync")) {
      p.makes("relaxed-arrive") ? isa::cluster_arrive_relaxed() : isa::cluster_arrive();
      isa::cluster_wait();
    }
    // blame: no-cluster-sync relaxed-arrive
    const float got = mine.load();
    // blame: exit-under-a-remote-read
    (p.out + index).store(10 * got + theirs.load());
    if (!p.makes("exit-under-a-remote-read")) isa::sync_cluster();
  }
};

// Block 0 sends each of four tiles to both blocks.
struct Broadcast : Defaults {
  struct Smem {
    Rows::Storage tile;
    SharedMemBarrier full;
  };
  static constexpr BlockShape kShape{.threads = 64, .cluster = 2};
  static constexpr int kBlocks = 2;
  static constexpr int kSteps = 4;
  static constexpr int kOutputs = kSteps * 2 * kCols;
  static double expected(int i) { return input(i / (2 * kCols) * 16, i % kCols); }

  static void run(const Params& p, Smem& smem) {
    const int thread = isa::thread_index();
    const int block = isa::block_index();
    const Rows::Tile tile = smem.tile.view()[0];
    const u32 full = smem.full.address();
    const u16 mask = p.makes("mask-omits-a-block") ? 1 : 3;
    if (thread == 0) smem.full.init();
    isa::sync_cluster();
    for (int step = 0; step < kSteps; ++step) {
      // blame: mask-omits-a-block
      if (thread == 0) smem.full.expect_bytes(kRowsBytes);
      if (thread == 0 && block == 0) {
        // blame: multicast-over-a-peer's-tile
        isa::tma_load_multicast(tile.ptr, p.rows.map, {0, 16 * step, 0}, full, mask);
      }
      smem.full.wait(static_cast<u32>(step % 2));
      (p.out + (2 * step + block) * kCols + thread).store(tile(0, thread).load().to_float());
      p.makes("multicast-over-a-peer's-tile") ? isa::sync_block() : isa::sync_cluster();
    }
    isa::sync_cluster();
  }
};

// Two clusters of 2x2, with wired roles that poll before they acquire. Each block adds a tile that
// its column shares to one that its row shares.
struct SquareCluster : Defaults {
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Add = Role<"add", RoleShape{.threads = 64}>;
  using Team = ClusterRoles<kSquare, Add, Load>;
  using Pipe = InputTilePipeline<Payload<Rows::Tile, Rows::Tile>, 2>;
  using Ring = Link<Team, Load, Pipe, Add, kSquare>;
  struct Smem {
    Pipe::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;
  static constexpr int kBlocks = 8;
  static constexpr int kSteps = 7;
  static constexpr int kOutputs = kBlocks * kCols;
  static int first_row(int block, int step) { return 64 * step + 16 * (block % 4 / 2); }
  static int second_row(int block, int step) { return 64 * step + 32 + 16 * (block % 2); }
  static double expected(int i) {
    double sum = 0;
    for (int step = 0; step < kSteps; ++step) {
      sum += input(first_row(i / kCols, step) + i % 16, i % kCols) +
             input(second_row(i / kCols, step) + i % 16, i % kCols);
    }
    return sum;
  }

  static void load(const Params& p, Ring::Producer producer) {
    const int block = isa::block_index();
    for (int step = 0; step < kSteps; ++step) {
      producer.acquire_if_needed(producer.try_acquire())
          .load(p.rows_along_m.at(first_row(block, step), 0),
                p.rows_along_n.at(second_row(block, step), 0));
    }
  }

  static void add(const Params& p, Ring::Consumer consumer, int col) {
    float sum = 0;
    for (int step = 0; step < kSteps + p.makes("polls-for-a-step-too-many"); ++step) {
      // blame: polls-for-a-step-too-many
      while (!consumer.try_acquire()) {
      }
      const auto stage = consumer.acquire();
      const auto [first, second] = stage.tiles();
      sum += first(col % 16, col).load().to_float() + second(col % 16, col).load().to_float();
    }
    (p.out + isa::block_index() * kCols + col).store(sum);
  }

  static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "rows");
    Team::wire(ring).run([&](Load) { load(p, ring.producer()); },
                         [&](Add role) { add(p, ring.consumer(), role.thread()); });
  }
};

// Each block adds a row to the sums of the block before, which it waits for. There are more blocks
// than fit at once.
struct Chain : Defaults {
  static constexpr BlockShape kShape{.threads = kCols};
  static constexpr int kBlocks = 6;
  static constexpr int kOutputs = kBlocks * kCols;
  static double expected(int i) { return input(i) + (i < kCols ? 0 : expected(i - kCols)); }

  static u32 peek(const Params& p, GlobalPtr<u32> flag) {
    if (p.makes("relaxed-read-of-the-flag")) return isa::atom_add_relaxed(flag, 0);
    // blame: flag-never-set waits-for-a-block-that-cannot-start plain-read-of-the-flag
    return p.makes("plain-read-of-the-flag") ? flag.load() : isa::ld_acquire(flag);
  }

  static void publish(const Params& p, GlobalPtr<u32> flag) {
    if (p.makes("relaxed-write-of-the-flag")) {
      isa::atom_add_relaxed(flag, 1);
    } else if (!p.makes("flag-never-set")) {
      isa::st_release(flag, 1);
    }
  }

  static void run(const Params& p, Smem& /*smem*/) {
    const int block = isa::block_index();
    const int index = block * kCols + isa::thread_index();
    const bool leads = isa::thread_index() == 0;
    const int awaited = p.makes("waits-for-a-block-that-cannot-start") ? kBlocks - 1 : block - 1;
    if (leads && awaited >= 0 && !p.makes("no-wait-for-the-flag")) {
      while (peek(p, p.flags + awaited) == 0) {
      }
    }
    if (!p.makes("no-sync-after-acquire")) isa::sync_block();
    // blame: relaxed-read-of-the-flag relaxed-write-of-the-flag no-wait-for-the-flag
    // blame: no-sync-after-acquire no-sync-before-release
    const float before = block == 0 ? 0 : (p.out + (index - kCols)).load();
    // blame: relaxed-read-of-the-flag relaxed-write-of-the-flag no-wait-for-the-flag
    // blame: no-sync-after-acquire no-sync-before-release
    (p.out + index).store(before + p.read(index));
    if (!p.makes("no-sync-before-release")) isa::sync_block();
    if (leads) publish(p, p.flags + block);
  }
};

// Whichever block finishes last adds up the rows of all.
struct LastBlockDone : Defaults {
  struct Smem {
    SMemArray<u32, 1>::Storage ticket;
  };
  static constexpr BlockShape kShape{.threads = kCols};
  static constexpr int kBlocks = 9;
  static constexpr int kOutputs = (kBlocks + 1) * kCols;
  static double expected(int i) {
    if (i < kBlocks * kCols) return input(i);
    double sum = 0;
    for (int block = 0; block < kBlocks; ++block) sum += input(block, i % kCols);
    return sum;
  }

  static u32 take_ticket(const Params& p) {
    if (p.makes("relaxed-counter")) return isa::atom_add_relaxed(p.flags, 1);
    // blame: counter-never-zeroed
    return isa::atom_add_acq_rel(p.makes("counter-never-zeroed") ? p.unwritten : p.flags, 1);
  }

  static void run(const Params& p, Smem& smem) {
    const int thread = isa::thread_index();
    const int index = isa::block_index() * kCols + thread;
    // blame: relaxed-counter blocks-share-an-output
    (p.out + (p.makes("blocks-share-an-output") ? thread : index)).store(p.read(index));
    isa::sync_block();
    if (thread == 0) smem.ticket.view()[0].store(take_ticket(p));
    isa::sync_block();
    if (smem.ticket.view()[0].load() != kBlocks - 1) return;
    float sum = 0;
    // blame: relaxed-counter
    for (int block = 0; block < kBlocks; ++block) sum += (p.out + block * kCols + thread).load();
    (p.out + kBlocks * kCols + thread).store(sum);
    if (thread == 0) p.flags.store(0);
  }
};

// Block 0 goes round the flags of all the others until each is set, and counts its laps in memory
// if it is asked to.
template <bool CountsLaps> struct Gather : Defaults {
  static constexpr BlockShape kShape{.threads = 1};
  static constexpr int kBlocks = 12;
  static constexpr int kOutputs = 1;
  static double expected(int /*index*/) { return kBlocks - 1; }

  static void run(const Params& p, Smem& /*smem*/) {
    const int block = isa::block_index();
    if (block != 0) return isa::st_release(p.flags + block, 1);
    const u32 wanted = p.makes("counts-itself") ? kBlocks : kBlocks - 1;
    u32 set = 0;
    for (u32 lap = 0; set != wanted; ++lap) {
      if (CountsLaps) p.flags.store(lap);
      set = 0;
      // blame: counts-itself
      for (int other = 1; other < kBlocks; ++other) set += isa::ld_acquire(p.flags + other);
    }
    p.out.store(static_cast<float>(set));
  }
};

}  // namespace tilepipe::mistakes
