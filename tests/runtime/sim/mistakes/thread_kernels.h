// Kernels whose threads meet in one block, through collectives and named barriers.
#pragma once

#include "tests/runtime/sim/mistakes/params.h"

namespace tilepipe::mistakes {

// Reverses 128 values through shared memory, twice, and swaps neighbours with a shuffle.
struct Reverse : Defaults {
  struct Smem {
    SMemArray<float, 128>::Storage values;
  };
  static constexpr int kOutputs = 256;
  static double expected(int i) { return input(i / 128 * 128 + 127 - (i % 128 ^ 1)); }

  static void meet(const Params& p) {
    const int thread = isa::thread_index();
    if (p.makes("no-sync")) return;
    if (p.makes("warp-sync-for-block-sync")) return isa::sync_warp();
    int threads = 128;
    if (p.makes("named-count-too-high")) threads = 160;
    if (p.makes("named-count-too-low")) threads = 64;
    if (p.makes("named-count-of-warps")) threads = 4;
    if (p.makes("named-counts-differ") && thread < 32) threads = 160;
    // blame: named-count-too-high named-count-too-low named-count-of-warps named-counts-differ
    isa::bar_sync(1, threads);
  }

  static float fetch(const Params& p, SMemArray<float, 128> values) {
    const int mirror = 127 - isa::thread_index();
    // blame: pointer-past-smem
    if (p.makes("pointer-past-smem")) return (values.ptr + mirror + 1).load();
    // blame: misaligned-shared-vector
    if (p.makes("misaligned-shared-vector")) return values[mirror / 2].load<2>()[0];
    // blame: no-sync warp-sync-for-block-sync no-sync-before-reuse index-past-array half-written
    return values[mirror + p.makes("index-past-array")].load();
  }

  static void write(const Params& p, int index, float value) {
    if (p.makes("store-past-buffer")) index += kOutputRows * kCols - 1;
    if (p.makes("threads-share-an-output")) index /= 2;
    // blame: misaligned-global-vector
    if (p.makes("misaligned-global-vector")) return (p.out + 2 * index + 1).store<2>({});
    // blame: store-past-buffer threads-share-an-output
    (p.out + index).store(value);
  }

  static void run(const Params& p, Smem& smem) {
    const int thread = isa::thread_index();
    const SMemArray<float, 128> values = smem.values.view();
    for (int first = 0; first < kOutputs; first += 128) {
      // blame: unwritten-global
      if (p.makes("unwritten-global")) p.unwritten.load();
      // blame: no-sync warp-sync-for-block-sync no-sync-before-reuse
      if (thread < 64 || !p.makes("half-written")) values[thread].store(p.read(first + thread));
      meet(p);
      float value = fetch(p, values);
      if (p.makes("lanes-return-early") && thread >= 120) return;
      // blame: shuffle-in-a-branch lanes-return-early
      if (thread < 16 || !p.makes("shuffle-in-a-branch")) value = isa::shfl_xor(value, 1);
      write(p, first + thread, value);
      // blame: shuffle-in-a-branch
      if (!p.makes("no-sync-before-reuse")) isa::sync_block();
    }
  }
};

// Two warpgroups take turns with one buffer, each opening the other's named barrier.
struct PingPong : Defaults {
  struct Smem {
    SMemArray<float, 128>::Storage totals;
  };
  static constexpr BlockShape kShape{.threads = 256};
  static constexpr int kTurns = 6;
  static constexpr int kOutputs = kTurns * 128;
  static double expected(int i) { return input(i) + (i < 128 ? 0 : expected(i - 128)); }

  static void run(const Params& p, Smem& smem) {
    const int side = isa::thread_index() / 128;
    const int thread = isa::thread_index() % 128;
    const SharedPtr<float> total = smem.totals.view()[thread];
    if (side == 1) total.store(0);
    if (side == 1 && !p.makes("nobody-serves")) isa::bar_arrive(1, 256);
    for (int turn = side; turn < kTurns; turn += 2) {
      // blame: nobody-serves
      isa::bar_sync(1 + side, 256);
      const float sum = total.load() + p.read(turn * 128 + thread);
      if (p.makes("hands-over-too-soon")) isa::bar_arrive(2 - side, 256);
      // blame: hands-over-too-soon
      total.store(sum);
      (p.out + turn * 128 + thread).store(sum);
      if (turn + 1 < kTurns && !p.makes("hands-over-too-soon")) isa::bar_arrive(2 - side, 256);
    }
  }
};

}  // namespace tilepipe::mistakes
