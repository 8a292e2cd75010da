// mma.sync and wgmma. A wgmma is checked when the whole warpgroup has issued it. Its group reads
// shared memory at some step after the commit, and ends at some later one.
#pragma once

#include <tilepipe/runtime/sim/checks/tensor_checks.h>
#include <tilepipe/runtime/sim/core/core.h>
#include <tilepipe/runtime/sim/units/collectives.h>
#include <tilepipe/runtime/sim/units/memory.h>

namespace tilepipe::sim {

class MmaUnit {
 public:
  MmaUnit(Core& core, TensorChecks& tensor_checks, CollectiveUnit& collectives, MemoryUnit& memory)
      : core_(core), tensor_checks_(tensor_checks), collectives_(collectives), memory_(memory) {}

  void mma(const MmaOperands& operands, Site site);
  void wgmma_fence(Site site);
  void wgmma(const MmaOperands& operands, Site site);
  void wgmma_commit(Site site);
  void wgmma_wait(int pending, Site site);

 private:
  void begin_instruction(std::span<const MmaOperands> threads, const Culprit& who);
  void issue_wgmma(Warpgroup& warpgroup, Site site);
  void take_registers(const MmaOperands& operands, const Culprit& who);
  void read_operands(Warpgroup& warpgroup, const MmaOperands& operands, Site site);
  void start_next_group(Block& block, Warpgroup& warpgroup);
  void retire_groups(Warp& warp);

  Core& core_;
  TensorChecks& tensor_checks_;
  CollectiveUnit& collectives_;
  MemoryUnit& memory_;
};

}  // namespace tilepipe::sim
