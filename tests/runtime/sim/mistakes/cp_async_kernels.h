// Kernels that use cp.async. They are compiled at run time, for `sim:` and `ptx:` devices alike.
#pragma once

#include <tilepipe/runtime/isa/isa.h>

namespace tilepipe::mistakes {

enum class CopyMistake : u8 {
  kNone,
  kNoArrival,
  kNoSyncBeforeArrival,
  kNoWaitForRelease,
  kPastTheEnd,
  kMisaligned,
  kNoCommit,
  kOneGroupShort,
  kNoWait,
  kSourceOverwritten,
  kFenceBeforeWait,
};

struct CopyParams {
  TensorMap y_map;  // One box of 32.
  GlobalPtr<float> x;
  GlobalPtr<float> y;
  int count;  // Of x.
  CopyMistake mistake;
};

// One warp feeds another with rows of 64 through 2 stages, and leaves as soon as it can.
struct CopiesInRing {
  using Params = CopyParams;
  static constexpr int kRows = 6;
  struct Smem {
    float rows[2][64];
    u64 full[2];
    u64 empty[2];
  };
  static constexpr BlockShape kShape{.threads = 2 * kWarpThreads};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    using enum CopyMistake;
    const int lane = isa::lane_index();
    const bool produces = isa::warp_index() == 0;
    if (isa::thread_index() < 2) {
      isa::mbarrier_init(isa::shared_address(&smem.full[lane]), 1);
      isa::mbarrier_init(isa::shared_address(&smem.empty[lane]), kWarpThreads);
    }
    isa::sync_block();
    const GlobalPtr<const float> x = p.x;
    float sum = 0;
    for (int row = 0; row < kRows; ++row) {
      const SharedPtr<float> stage{isa::shared_address(smem.rows[row % 2])};
      const u32 full = isa::shared_address(&smem.full[row % 2]);
      const u32 empty = isa::shared_address(&smem.empty[row % 2]);
      if (!produces) {
        isa::mbarrier_wait(full, row / 2 % 2);
        // blame: copies-without-arrival
        const Vector<float, 2> pair = (stage + 2 * lane).load<2>();
        sum += pair[0] + pair[1];
        isa::mbarrier_arrive(empty);
        continue;
      }
      if (row >= 2 && p.mistake != kNoWaitForRelease) isa::mbarrier_wait(empty, (row / 2 - 1) % 2);
      for (int col = lane; col < 64; col += kWarpThreads) {
        const int at = row * 64 + col;
        // blame: copies-without-arrival copy-past-the-end
        isa::cp_async<4>(stage + col, x + at, at < p.count || p.mistake == kPastTheEnd);
      }
      if (p.mistake == kNoSyncBeforeArrival) isa::sync_warp();
      // blame: arrival-before-copies
      if (p.mistake != kNoArrival) isa::cp_async_arrive(full);
      if (p.mistake != kNoSyncBeforeArrival) isa::sync_warp();
      if (lane == 0) isa::mbarrier_arrive(full);
    }
    if (!produces) (p.y + lane).store(sum);
  }
};

// y = x[0:32], by way of TMA, and y[32:64] = x[32:64] reversed.
struct CopiesInGroups {
  using Params = CopyParams;
  struct Smem {
    alignas(128) float values[64];
  };
  static constexpr BlockShape kShape{.threads = kWarpThreads};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    using enum CopyMistake;
    const int lane = isa::lane_index();
    const SharedPtr<float> values{isa::shared_address(smem.values)};
    const GlobalPtr<const float> x = p.x;
    const int skew = p.mistake == kMisaligned ? 1 : 0;
    // blame: copy-misaligned fence-before-copy-lands
    if (lane < 8) isa::cp_async<16>(values + 4 * lane, x + 4 * lane + skew, true);
    isa::cp_async_commit();
    // blame: copy-not-awaited source-overwritten
    if (lane < 16) isa::cp_async<8>(values + 32 + 2 * lane, x + 32 + 2 * lane, true);
    if (p.mistake != kNoCommit) isa::cp_async_commit();
    if (p.mistake == kFenceBeforeWait) isa::fence_proxy_async();
    isa::cp_async_wait<1>();
    if (p.mistake == kNoCommit) isa::cp_async_wait<0>();
    if (p.mistake != kFenceBeforeWait) isa::fence_proxy_async();
    isa::sync_warp();
    if (lane == 0) {
      // blame: fence-before-copy-lands
      isa::tma_store(p.y_map, {0}, values);
      isa::tma_store_commit();
      isa::tma_store_wait<0>();
    }
    // blame: source-overwritten
    if (p.mistake == kSourceOverwritten) (p.x + 32 + lane).store(0);
    if (p.mistake == kOneGroupShort) {
      isa::cp_async_wait<1>();
    } else if (p.mistake != kNoWait) {
      isa::cp_async_wait<0>();
    }
    isa::sync_block();
    // blame: copy-not-awaited
    (p.y + 32 + lane).store((values + (63 - lane)).load());
  }
};

}  // namespace tilepipe::mistakes
