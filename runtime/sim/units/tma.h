// TMA. An instruction is checked when it is issued, and moves its bytes at some later step.
#pragma once

#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/checks/barrier_checks.h>
#include <tilepipe/runtime/sim/checks/tma_checks.h>
#include <tilepipe/runtime/sim/core/core.h>
#include <tilepipe/runtime/sim/units/mbarrier.h>
#include <tilepipe/runtime/sim/units/memory.h>
#include <tilepipe/runtime/sim/units/tma_copy.h>

namespace tilepipe::sim {

class TmaUnit {
 public:
  TmaUnit(Core& core, AccessChecks& accesses, BarrierChecks& barrier_checks, TmaChecks& tma_checks,
          MemoryUnit& memory, MbarrierUnit& mbarriers)
      : core_(core),
        accesses_(accesses),
        barrier_checks_(barrier_checks),
        tma_checks_(tma_checks),
        memory_(memory),
        mbarriers_(mbarriers) {}

  void tma_load(const TensorCopy& copy, Site site);
  void tma_store(const TensorCopy& copy, Site site);
  // Cluster launch control. The answer is the index of a cluster, and then `kCancelled` or 0.
  static constexpr u64 kCancelled = 0x6c65636e6163;
  void try_cancel(u32 answer, u32 barrier, bool to_all, Site site);
  // Reads such an answer.
  bool has_cancelled(u64 high_half, Site site);
  void tma_store_commit();
  void tma_store_wait(int pending, bool source_only, Site site);

 private:
  std::shared_ptr<TmaCopy> begin_copy(const TensorCopy& copy, bool is_store, Site site);
  void land_load(const TmaCopy& copy, Block& block, Barrier& barrier, bool records_source);
  Thread::StoreQueue& store_queue();

  Core& core_;
  AccessChecks& accesses_;
  BarrierChecks& barrier_checks_;
  TmaChecks& tma_checks_;
  MemoryUnit& memory_;
  MbarrierUnit& mbarriers_;
};

}  // namespace tilepipe::sim
