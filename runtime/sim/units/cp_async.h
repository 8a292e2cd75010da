// cp.async. A copy is checked when it is issued, and all that a warp has under way land together at
// some later step. The checks know of each only what a wait or a barrier says.
#pragma once

#include <tilepipe/runtime/sim/core/core.h>
#include <tilepipe/runtime/sim/units/mbarrier.h>
#include <tilepipe/runtime/sim/units/memory.h>

namespace tilepipe::sim {

class CpAsyncUnit {
 public:
  CpAsyncUnit(Core& core, MemoryUnit& memory, MbarrierUnit& mbarriers)
      : core_(core), memory_(memory), mbarriers_(mbarriers) {}

  // Zeros follow the `source_bytes`.
  void cp_async(const MemoryOperand& to, u64 from, u32 source_bytes, Site site);
  void cp_async_commit();
  void cp_async_wait(int pending, Site site);
  void cp_async_arrive(u32 address, Site site);
  // The same as one of the barrier's counted arrivals.
  void cp_async_arrive_counted(u32 address, Site site);

 private:
  Thread::CopyQueue& copy_queue();
  void land(Warp& warp);

  Core& core_;
  MemoryUnit& memory_;
  MbarrierUnit& mbarriers_;
};

}  // namespace tilepipe::sim
