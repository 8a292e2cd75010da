// mbarriers: their arrivals, byte counts, phases and waits.
#pragma once

#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/checks/barrier_checks.h>
#include <tilepipe/runtime/sim/core/core.h>
#include <tilepipe/runtime/sim/units/memory.h>

namespace tilepipe::sim {

class MbarrierUnit {
 public:
  MbarrierUnit(Core& core, AccessChecks& accesses, BarrierChecks& barrier_checks,
               MemoryUnit& memory)
      : core_(core), accesses_(accesses), barrier_checks_(barrier_checks), memory_(memory) {}

  void mbarrier_init(u32 address, u32 count, Site site);
  void mbarrier_update(u32 address, const BarrierUpdate& update, Site site);
  bool mbarrier_wait(u32 address, u32 parity, bool block, Site site);
  void invalidate(u32 address, Site site);
  void fence_mbarrier_init();
  void name_barrier(u32 address, const isa::BarrierName& name);
  Barrier& find_barrier(Thread& thread, u32 address, Site site);
  void update_barrier(Barrier& barrier, const BarrierUpdate& update, const Knowledge& knowledge,
                      const Culprit& who, u64 time);
  void deliver(Barrier& barrier, u32 bytes, const Knowledge& issuer, const Culprit& who, u64 time);
  // The running thread keeps the phase open for its copies so far, until `let_go`.
  void hold(Barrier& barrier, const Thread::CopyQueue& copies, Site site);
  void let_go(Barrier& barrier);

 private:
  void complete_phase_if_due(Barrier& barrier);
  void pass(Thread& thread, Barrier& barrier, u32 parity, Site site);

  Core& core_;
  AccessChecks& accesses_;
  BarrierChecks& barrier_checks_;
  MemoryUnit& memory_;
};

}  // namespace tilepipe::sim
