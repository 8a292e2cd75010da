// SM100's tensor cores. An MMA or a copy is checked when its thread issues it, and moves its data
// at some later step.
#pragma once

#include <tilepipe/runtime/sim/arithmetic/tcgen05_operands.h>
#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/checks/tensor_checks.h>
#include <tilepipe/runtime/sim/core/core.h>
#include <tilepipe/runtime/sim/units/mbarrier.h>
#include <tilepipe/runtime/sim/units/memory.h>
#include <tilepipe/runtime/sim/units/tensor_memory.h>

namespace tilepipe::sim {

class Tcgen05Unit {
 public:
  Tcgen05Unit(Core& core, AccessChecks& accesses, TensorChecks& tensor_checks, MemoryUnit& memory,
              MbarrierUnit& mbarriers, TensorMemoryUnit& tensor_memory_unit)
      : core_(core),
        accesses_(accesses),
        tensor_checks_(tensor_checks),
        memory_(memory),
        mbarriers_(mbarriers),
        tensor_memory_unit_(tensor_memory_unit) {}

  void tcgen05_cp(u32 to, u64 from, u32 lease, int blocks, Site site);
  void copy(u32 to, u64 from, TmemCopyShape shape, Site site);
  void tcgen05_mma(isa::detail::Tcgen05Mma mma, Site site);
  void tcgen05_commit(u32 address, Site site);
  // The same to that place in each block of the mask.
  void commit_to_each(u32 address, u32 block_mask, Site site);

 private:
  // The running thread's block, or both of its pair.
  absl::InlinedVector<Block*, 2> blocks_of(int count, Site site);
  Access begin_tensor_work(Agent agent, u64 accumulator, Site site);
  void read_by_descriptor(Block& block, u64 descriptor, std::span<const u32> pieces,
                          u32 piece_bytes, const Access& access, Site site);
  void post_tensor_work(TensorMemory& memory, std::function<void()> work);

  Core& core_;
  AccessChecks& accesses_;
  TensorChecks& tensor_checks_;
  MemoryUnit& memory_;
  MbarrierUnit& mbarriers_;
  TensorMemoryUnit& tensor_memory_unit_;
};

}  // namespace tilepipe::sim
