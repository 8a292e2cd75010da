// SM100's tensor memory: its allocation, its loads and stores, and its fences.
#pragma once

#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/checks/tensor_checks.h>
#include <tilepipe/runtime/sim/core/core.h>
#include <tilepipe/runtime/sim/units/collectives.h>
#include <tilepipe/runtime/sim/units/memory.h>

namespace tilepipe::sim {

class TensorMemoryUnit {
 public:
  TensorMemoryUnit(Core& core, AccessChecks& accesses, TensorChecks& tensor_checks,
                   CollectiveUnit& collectives, MemoryUnit& memory)
      : core_(core),
        accesses_(accesses),
        tensor_checks_(tensor_checks),
        collectives_(collectives),
        memory_(memory) {}

  void tcgen05_alloc(u32 result, int columns, int blocks, Site site);
  void tcgen05_relinquish(Site site);
  void tcgen05_dealloc(u32 address, int columns, Site site);
  void tcgen05_move(const isa::detail::TmemMove& move, Site site);
  void tcgen05_wait(bool stores, Site site);
  void tcgen05_fence_before(Site site);
  void tcgen05_fence_after(Site site);
  // Of the running thread's block.
  TensorMemory& tensor_memory(Site site);
  static TensorMemory::Queue& tensor_queue(Block& block, const TensorMemory::QueueKey& key);

 private:
  // `gather` for an instruction whose `operands` must be the same in every lane.
  void gather_for_tensor_memory(u64 operands, u32* registers, Site site,
                                absl::FunctionRef<void()> action);
  void grant_tensor_memory(TensorMemory& memory);

  Core& core_;
  AccessChecks& accesses_;
  TensorChecks& tensor_checks_;
  CollectiveUnit& collectives_;
  MemoryUnit& memory_;
};

}  // namespace tilepipe::sim
