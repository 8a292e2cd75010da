// Kernels with bulk copies, reducing stores and tensor maps of high rank, for `sim:` and `ptx:`
// devices alike.
#pragma once

#include <tilepipe/pipeline/barrier.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/isa.h>

namespace tilepipe::mistakes {

inline constexpr u32 kRowBytes = kWarpThreads * sizeof(float);

// A row of one float for each lane, 16 bytes into shared memory.
struct RowSmem {
  SharedMemBarrier full;
  SMemArray<float, kWarpThreads>::Storage row;
};

enum class Handover : u8 {
  kWritersFence,
  kSignallerFences,
  kIssuerFences,
  kNoFence,
  kSharedFence,
  kFenceBeforeStore,
  kFenceAfterSignal,
  kFenceBeforeWait,
  kFenceByBystander,
  kFenceWithoutWait,
  kOddBytes,
  kSourceOff16,
  kTargetOff16,
  kPastTheBuffer,
  kPastSmem,
  kNoBarrierWait,
};

// Block 0 writes a row with ordinary stores, and block 1 reads it with a bulk load.
struct StoreThenBulkLoad {
  struct Params {
    GlobalPtr<float> row, out;
    GlobalPtr<u32> flag;
    Handover how;
  };
  using Smem = RowSmem;
  static constexpr BlockShape kShape{.threads = kWarpThreads};

  TILEPIPE_DEVICE static void write(const Params& p, int lane) {
    using enum Handover;
    if (p.how == kFenceBeforeStore) isa::fence_proxy_async_global();
    // blame: unfenced-global-store
    (p.row + lane).store(static_cast<float>(lane + 1));
    if (p.how == kWritersFence || p.how >= kOddBytes) isa::fence_proxy_async_global();
    if (p.how == kSharedFence) isa::fence_proxy_async();
    isa::sync_block();
    if (p.how == kFenceByBystander && lane == 1) isa::fence_proxy_async_global();
    if (lane != 0) return;
    if (p.how == kSignallerFences) isa::fence_proxy_async_global();
    isa::st_release(p.flag, 1);
    if (p.how == kFenceAfterSignal) isa::fence_proxy_async_global();
  }

  TILEPIPE_DEVICE static void issue(const Params& p, SharedPtr<float> row, u32 full) {
    using enum Handover;
    if (p.how == kFenceBeforeWait) isa::fence_proxy_async_global();
    while ((p.how == kFenceWithoutWait ? isa::atom_add_relaxed(p.flag, 0)
                                       : isa::ld_acquire(p.flag)) == 0) {
    }
    if (p.how == kIssuerFences || p.how == kFenceWithoutWait) isa::fence_proxy_async_global();
    const u32 bytes = p.how == kOddBytes                               ? 24
                      : p.how == kPastSmem                             ? 0U - 16
                      : p.how == kSourceOff16 || p.how == kTargetOff16 ? 16
                                                                       : kRowBytes;
    const int skipped = p.how == kSourceOff16 ? 2 : p.how == kPastTheBuffer ? 4 : 0;
    isa::mbarrier_arrive_expect_tx(full, kRowBytes);
    isa::bulk_load(row, p.row, 0, full);
    // blame: unfenced-global-store bad-bulk-load
    isa::bulk_load(row + (p.how == kTargetOff16 ? 2 : 0), p.row + skipped, bytes, full);
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int lane = isa::lane_index();
    if (isa::block_index() == 0) return write(p, lane);
    if (lane == 0) smem.full.init();
    isa::sync_block();
    if (lane == 0) issue(p, smem.row.view().ptr, smem.full.address());
    if (p.how != Handover::kNoBarrierWait) smem.full.wait(0);
    (p.out + lane).store(smem.row.view()[lane].load());
  }
};

enum class Summing : u8 {
  kInAnyOrder,
  kInTurn,  // Block 0 stores, the others add one after another, and the last loads the sum.
  kStoreAmongReductions,
  kSignalAfterSourceWait,
  kLoadWithoutWait,
  kZeroedWithoutFence,
  kNoSharedFence,
};

// Block b adds b + 1 + lane to each element of a row, through a tensor map or without one.
struct SumOfBlocks {
  static constexpr int kBlocks = 6;
  struct Params {
    TensorMap map;
    GlobalPtr<float> sum, out;
    GlobalPtr<u32> turn;
    bool mapped;
    Summing how;
  };
  struct Smem {
    SMemTileArray<float, Layout::row_major(1, kWarpThreads), 1>::Storage row;
    SharedMemBarrier full;
  };
  static constexpr BlockShape kShape{.threads = kWarpThreads};

  template <isa::TmaReduce Reduce>
  TILEPIPE_DEVICE static void send(const Params& p, SharedPtr<float> row) {
    p.mapped ? isa::tma_store<Reduce>(p.map, {0}, row)
             : isa::bulk_store<Reduce>(p.sum, row, kRowBytes);
    isa::tma_store_commit();
  }

  TILEPIPE_DEVICE static void copy_out(const Params& p, SharedPtr<float> row, Smem& smem) {
    smem.full.init();
    smem.full.expect_bytes(kRowBytes);
    isa::bulk_load(row, p.sum, kRowBytes, smem.full.address());
    smem.full.wait(0);
    isa::bulk_store(p.out, row, kRowBytes);
    isa::tma_store_commit();
    isa::tma_store_wait_read<0>();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    using enum Summing;
    const int block = isa::block_index();
    const int lane = isa::lane_index();
    const SharedPtr<float> row = smem.row.view().ptr;
    (row + lane).store(static_cast<float>(block + 1 + lane));
    if (p.how != kNoSharedFence) isa::fence_proxy_async();
    if (p.how == kZeroedWithoutFence && block == 0) (p.sum + lane).store(0);
    isa::sync_block();
    if (lane != 0) return;
    const bool in_turn = p.how != kInAnyOrder && p.how != kStoreAmongReductions;
    while (in_turn && isa::ld_acquire(p.turn) != static_cast<u32>(block)) {
    }
    const bool overwrites = block == 0 && p.how != kInAnyOrder && p.how != kZeroedWithoutFence;
    overwrites ? send<isa::TmaReduce::kNone>(p, row) : send<isa::TmaReduce::kAdd>(p, row);
    const bool last = block == kBlocks - 1;
    const bool hasty = p.how == (last ? kLoadWithoutWait : kSignalAfterSourceWait);
    hasty || !in_turn ? isa::tma_store_wait_read<0>() : isa::tma_store_wait<0>();
    if (!in_turn) return;
    isa::st_release(p.turn, static_cast<u32>(block) + 1);
    if (last) copy_out(p, row, smem);
  }
};

// Loads a box of `source`, stores it in `target`, and adds it to `target` somewhere else.
template <int Rank> struct MoveBox {
  static constexpr int kElements = 4 << (Rank - 1);  // 4 x 2 x 2 ...
  struct Params {
    TensorMap source, target;
    GlobalPtr<i32> box;
    int from[Rank], stored_at[Rank], added_at[Rank];
  };
  struct Smem {
    typename SMemTileArray<i32, Layout::row_major(1, kElements), 1>::Storage box;
    SharedMemBarrier full;
  };
  static constexpr BlockShape kShape{.threads = 1};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const SharedPtr<i32> box = smem.box.view().ptr;
    smem.full.init();
    smem.full.expect_bytes(kElements * sizeof(i32));
    isa::tma_load(box, p.source, p.from, smem.full.address());
    smem.full.wait(0);
    for (int i = 0; i < kElements; ++i) (p.box + i).store((box + i).load());
    isa::tma_store(p.target, p.stored_at, box);
    isa::tma_store_commit();
    isa::tma_store_wait<0>();
    // blame: negative-outer-coordinate
    isa::tma_store<isa::TmaReduce::kAdd>(p.target, p.added_at, box);
    isa::tma_store_commit();
    isa::tma_store_wait_read<0>();
  }
};

}  // namespace tilepipe::mistakes
