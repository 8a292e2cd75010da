// Kernels that drive mbarriers and TMA by hand.
#pragma once

#include "tests/runtime/sim/mistakes/params.h"

namespace tilepipe::mistakes {

// One 16x64 box over a tensor of 8 rows.
struct EdgeLoad : Defaults {
  struct Smem {
    Rows::Storage tile;
    SharedMemBarrier full;
    SMemArray<u8, 128>::Storage slack;
  };
  static constexpr int kOutputs = 16 * kCols;
  static double expected(int i) { return 1 + (i < kShortRows * kCols ? input(i) : 0); }

  static void set_up(const Params& p, Smem& smem) {
    const int count = p.makes("count-too-high") ? 2 : p.makes("count-of-zero") ? 0 : 1;
    // blame: init-by-every-thread count-of-zero
    smem.full.init(count);
    smem.full.name({"rows", "full", 0, "load"});
  }

  static void load(const Params& p, Smem& smem) {
    int bytes = kRowsBytes;
    if (p.makes("bytes-of-the-rows-inside")) bytes /= 2;
    if (p.makes("bytes-as-floats")) bytes *= 2;
    if (p.makes("nobody-arrives")) {
      isa::mbarrier_expect_tx(smem.full.address(), static_cast<u32>(bytes));
    } else if (p.makes("no-bytes-expected")) {
      // blame: no-bytes-expected
      smem.full.arrive();
    } else {
      // blame: bytes-of-the-rows-inside bytes-as-floats no-copy every-lane-loads no-init
      smem.full.expect_bytes(bytes);
    }
    if (p.makes("no-copy")) return;
    const TensorMap copy = p.short_rows.map;
    const TensorMap& map = p.makes("map-by-value") ? copy : p.short_rows.map;
    const int col = p.makes("box-off-16-bytes") ? 4 : 0;
    const int shift = p.makes("tile-off-128-bytes") ? 8 : p.makes("tile-over-barrier") ? 64 : 0;
    // blame: bytes-of-the-rows-inside bytes-as-floats no-bytes-expected no-wait map-by-value
    // blame: box-off-16-bytes tile-off-128-bytes tile-over-barrier
    isa::tma_load(smem.tile.view().ptr + shift, map, {col, 0, 0}, smem.full.address());
  }

  static void run(const Params& p, Smem& smem) {
    const int thread = isa::thread_index();
    if (thread == 0 || p.makes("init-by-every-thread")) {
      if (!p.makes("no-init")) set_up(p, smem);
    }
    if (!p.makes("no-sync-after-init")) isa::sync_block();
    if (thread == 0 || (thread < 32 && p.makes("every-lane-loads"))) load(p, smem);
    if (!p.makes("no-sync-after-init")) isa::sync_block();

    isa::name_role("read");
    const u32 parity = p.makes("first-parity-of-one") ? 1 : p.makes("parity-of-two") ? 2 : 0;
    // blame: nobody-arrives count-too-high no-sync-after-init first-parity-of-one parity-of-two
    if (!p.makes("no-wait")) smem.full.wait(parity);
    for (int i = thread; i < kOutputs; i += kShape.threads) {
      // blame: no-wait
      const bf16 value = smem.tile.view()[0](i / kCols, i % kCols).load();
      (p.out + i).store(1 + value.to_float());
    }
  }
};

// One barrier guards two buffers, and completes at each of six steps.
struct OneBarrier : Defaults {
  struct Smem {
    Rows::Storage first;
    Rows::Storage second;
    SharedMemBarrier full;
  };
  static constexpr int kSteps = 6;
  static constexpr int kOutputs = kSteps * kCols;
  static double expected(int i) {
    return input(i / kCols * 32, i % kCols) + input(i / kCols * 32 + 16, i % kCols);
  }

  static void run(const Params& p, Smem& smem) {
    const int thread = isa::thread_index();
    const Rows::Tile first = smem.first.view()[0];
    const Rows::Tile second = smem.second.view()[0];
    if (thread == 0) smem.full.init();
    isa::sync_block();
    for (int step = 0; step < kSteps; ++step) {
      if (thread == 0) {
        // blame: bytes-of-one-copy no-sync-between-steps
        smem.full.expect_bytes(p.makes("bytes-of-one-copy") ? kRowsBytes : 2 * kRowsBytes);
        isa::tma_load(first.ptr, p.rows.map, {0, 32 * step, 0}, smem.full.address());
        isa::tma_load(second.ptr, p.rows.map, {0, 32 * step + 16, 0}, smem.full.address());
      }
      int parity = step % 2;
      if (p.makes("parity-of-a-ring-of-three")) parity = step / 3 % 2;
      if (p.makes("parity-never-flips")) parity = 0;
      // blame: parity-of-a-ring-of-three parity-never-flips no-sync-between-steps
      smem.full.wait(static_cast<u32>(parity));
      if (thread < kCols) {
        const float sum = first(0, thread).load().to_float() + second(0, thread).load().to_float();
        (p.out + step * kCols + thread).store(sum);
      }
      if (!p.makes("no-sync-between-steps")) isa::sync_block();
    }
  }
};

// A warp of producers and two of consumers on a bare ring, whose counts are typed by hand.
struct BareRing : Defaults {
  struct Smem {
    SMemArray<float, 64>::Storage values;
    SMemArray<SharedMemBarrier, 4>::Storage barriers;
  };
  static constexpr BlockShape kShape{.threads = 96};
  static constexpr int kSteps = 6;
  static constexpr int kOutputs = 64;
  static double expected(int i) {
    double sum = 0;
    for (int step = 0; step < kSteps; ++step) sum += input(step, i % 32);
    return sum;
  }

  static void produce(const Params& p, Smem& smem, ProducerConsumerPipeline<2> ring) {
    const int lane = isa::lane_index();
    for (int step = 0; step < kSteps; ++step, ring.producer_step()) {
      // blame: empty-count-too-high
      if (!p.makes("no-wait-for-empty")) ring.wait_consumer();
      const MbarPtr full = ring.producer_mbar(ring.producer_stage());
      const float value = p.read(step * kCols + lane);
      if (p.makes("arrive-before-store")) full->arrive();
      // blame: arrive-before-store read-after-arrive
      smem.values.view()[32 * static_cast<int>(ring.producer_stage()) + lane].store(value);
      // blame: full-count-of-one no-wait-for-empty
      if (!p.makes("arrive-before-store")) full->arrive();
    }
  }

  static void consume(const Params& p, Smem& smem, ProducerConsumerPipeline<2> ring) {
    float sum = 0;
    for (int step = 0; step < kSteps; ++step) {
      // blame: empty-count-too-high
      auto stage = ring.consume_explicit();
      if (p.makes("read-after-arrive")) stage.arrive();
      // blame: arrive-before-store read-after-arrive
      sum += smem.values.view()[32 * static_cast<int>(stage.index()) + isa::lane_index()].load();
      // blame: empty-count-of-one-warp
      if (!p.makes("read-after-arrive")) stage.arrive();
    }
    (p.out + (isa::thread_index() - 32)).store(sum);
  }

  static void run(const Params& p, Smem& smem) {
    const ProducerConsumerPipeline<2> ring(smem.barriers.view().ptr);
    const int full = p.makes("full-count-of-one") ? 1 : 32;
    const int empty =
        p.makes("empty-count-of-one-warp") ? 32 : (p.makes("empty-count-too-high") ? 96 : 64);
    // blame: full-count-of-one empty-count-of-one-warp
    if (isa::thread_index() == 0) ring.init_mbars(full, empty);
    isa::sync_block();
    isa::thread_index() < 32 ? produce(p, smem, ring) : consume(p, smem, ring);
  }
};

// Threads fill a 64x64 tile and one stores it by TMA, twice over.
struct StoreTile : Defaults {
  struct Smem {
    OutTiles::Storage tile;
  };
  static constexpr int kOutputs = 2 * OutTiles::Tile::kSize;
  static double expected(int i) { return i + 1; }

  static void store(const Params& p, OutTiles::Tile tile, int round) {
    if (p.makes("fence-by-the-issuer-alone")) isa::fence_proxy_async();
    const int row = p.makes("same-rows-twice") ? 0 : p.makes("negative-row") ? -8 : 64 * round;
    // blame: no-proxy-fence fence-by-the-issuer-alone no-sync-before-store no-store-wait
    // blame: no-store-commit no-last-store-wait negative-row same-rows-twice half-a-tile
    // blame: no-sync-after-store-wait
    isa::tma_store(p.sink.map, {0, row, 0}, tile.ptr);
    if (!p.makes("no-store-commit")) isa::tma_store_commit();
    if (!p.makes(round == 0 ? "no-store-wait" : "no-last-store-wait"))
      isa::tma_store_wait_read<0>();
  }

  static void run(const Params& p, Smem& smem) {
    const OutTiles::Tile tile = smem.tile.view()[0];
    const int size = OutTiles::Tile::kSize;
    for (int round = 0; round < 2; ++round) {
      for (int i = isa::thread_index(); i < size; i += p.makes("half-a-tile") ? 256 : 128) {
        // blame: no-proxy-fence fence-by-the-issuer-alone no-sync-before-store no-store-wait
        // blame: no-store-commit no-sync-after-store-wait
        tile(i / kCols, i % kCols).store(static_cast<float>(round * size + i + 1));
      }
      if (!p.makes("no-proxy-fence") && !p.makes("fence-by-the-issuer-alone"))
        isa::fence_proxy_async();
      if (!p.makes("no-sync-before-store")) isa::sync_block();
      if (isa::thread_index() == 0) store(p, tile, round);
      if (!p.makes("no-sync-after-store-wait")) isa::sync_block();
    }
  }
};

// Writes the output and loads it back by TMA.
struct Reload : Defaults {
  struct Smem {
    OutTiles::Storage written;
    OutTiles::Storage loaded;
    SharedMemBarrier full;
    float plain;
  };
  static constexpr BlockShape kShape{.threads = 1};
  static constexpr int kOutputs = OutTiles::Tile::kSize + 1;
  static double expected(int /*index*/) { return 3; }

  static void run(const Params& p, Smem& smem) {
    const OutTiles::Tile written = smem.written.view()[0];
    const OutTiles::Tile loaded = smem.loaded.view()[0];
    smem.full.init();
    if (p.makes("plain-member-of-smem")) smem.plain = 3;
    if (p.makes("tma-after-global-stores")) {
      // blame: tma-after-global-stores
      p.out.store(3);
    } else {
      for (int i = 0; i < OutTiles::Tile::kSize; ++i) written(i).store(3);
      isa::fence_proxy_async();
      // blame: wait-for-the-source-alone
      p.sink.store(written, 0, 0);
      p.makes("wait-for-the-source-alone") ? isa::tma_store_wait_read<0>()
                                           : isa::tma_store_wait<0>();
    }
    smem.full.expect_bytes(OutTiles::storage_size);
    // blame: tma-after-global-stores wait-for-the-source-alone
    isa::tma_load(loaded.ptr, p.reload.map, {0, 0, 0}, smem.full.address());
    // blame: polls-the-next-phase
    while (!smem.full.try_wait(0) || (p.makes("polls-the-next-phase") && !smem.full.try_wait(1))) {
    }
    (p.out + OutTiles::Tile::kSize).store(loaded(0).load());
  }
};

}  // namespace tilepipe::mistakes
