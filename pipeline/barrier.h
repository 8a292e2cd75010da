// `SharedMemBarrier`: one mbarrier. It has a phase bit, and counts of the arrivals and the bytes
// still owed; when both reach zero the phase flips and the arrivals reload.
//
//   struct Smem { SharedMemBarrier loaded; };
//   smem.loaded.init();  ...  smem.loaded.expect_bytes(1024);  ...  smem.loaded.wait(0);
//
// Pipelines make these calls for you, with counts derived from types.
#pragma once

#include <tilepipe/runtime/isa/mbarrier.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe {

class alignas(8) SharedMemBarrier {
 public:
  static constexpr bool kPassesSeam = true;

  // A barrier is its place in shared memory, so a copy would be no barrier.
  SharedMemBarrier(const SharedMemBarrier&) = delete;
  SharedMemBarrier& operator=(const SharedMemBarrier&) = delete;

  TILEPIPE_DEVICE u32 address(Site site = Site::here()) const {
    return isa::shared_address(&state_, site);
  }

  // Sets the arrivals of each phase. Other threads may use the barrier after a block or cluster
  // barrier.
  TILEPIPE_DEVICE void init(i32 count = 1, Site site = Site::here()) const {
    isa::mbarrier_init(address(site), static_cast<u32>(count), site);
  }
  // What reports call it.
  TILEPIPE_DEVICE void name(const isa::BarrierName& name, Site site = Site::here()) const {
    isa::name_barrier(address(site), name);
  }

  // One arrival for each calling thread.
  TILEPIPE_DEVICE void arrive(Site site = Site::here()) const {
    isa::mbarrier_arrive(address(site), site);
  }
  // Adds pending bytes and arrives once.
  TILEPIPE_DEVICE void expect_bytes(i32 bytes, Site site = Site::here()) const {
    isa::mbarrier_arrive_expect_tx(address(site), static_cast<u32>(bytes), site);
  }
  // Arrives on the same barrier of block `cta` of the cluster.
  TILEPIPE_DEVICE void arrive_cluster(int cta, i32 count = 1, Site site = Site::here()) const {
    isa::mbarrier_arrive_cluster(isa::mapa(address(site), cta, site), static_cast<u32>(count),
                                 site);
  }
  // `expect_bytes` on the same barrier of block `cta`, if `predicate`.
  TILEPIPE_DEVICE void arrive_and_expect_bytes(i32 bytes, int cta, bool predicate,
                                               Site site = Site::here()) const {
    if (!predicate) return;
    isa::mbarrier_arrive_expect_tx_cluster(isa::mapa(address(site), cta, site),
                                           static_cast<u32>(bytes), site);
  }

  // Blocks while the phase bit equals `phase`.
  TILEPIPE_DEVICE void wait(u32 phase = 0, Site site = Site::here()) const {
    isa::mbarrier_wait(address(site), phase, site);
  }
  // The same where other blocks of the cluster have stored what the barrier hands over.
  TILEPIPE_DEVICE void wait_cluster(u32 phase, Site site = Site::here()) const {
    isa::mbarrier_wait_cluster(address(site), phase, site);
  }
  // Whether `wait(phase)` would pass.
  TILEPIPE_DEVICE bool try_wait(u32 phase, Site site = Site::here()) const {
    return isa::mbarrier_test_wait(address(site), phase, site);
  }

 private:
  u64 state_;
};

// Where a barrier is. Call its members through `->`.
using MbarPtr = SharedPtr<SharedMemBarrier>;

}  // namespace tilepipe
