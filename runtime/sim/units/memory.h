// Addresses, ordinary loads and stores, and the matrix moves.
#pragma once

#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/core/core.h>
#include <tilepipe/runtime/sim/units/collectives.h>

namespace tilepipe::sim {

class MemoryUnit {
 public:
  MemoryUnit(Core& core, AccessChecks& accesses, CollectiveUnit& collectives)
      : core_(core), accesses_(accesses), collectives_(collectives) {}

  u32 shared_address(const void* member_of_smem, Site site);
  void* shared_object(u32 address);
  u32 map_to_block(u32 address, int rank, Site site);
  void load(const MemoryOperand& from, void* value, Site site);
  void store(const MemoryOperand& to, const void* value, Site site);
  void move_matrices(const MatrixMove& move, Site site);
  void fence_proxy_async();
  SharedPlace locate(const Thread& thread, u32 address, u32 bytes, u32 alignment, Site site);
  const GlobalMemory::Allocation& locate_global(const Thread& thread, u64 address, u64 bytes,
                                                u32 alignment, Site site);
  // Checks and counts an access, and gives its bytes.
  u8* access(Thread& thread, const MemoryOperand& operand, Agent agent, bool writes, Site site);
  void note_load(Thread& thread, u64 address, Site site);

 private:
  Core& core_;
  AccessChecks& accesses_;
  CollectiveUnit& collectives_;
};

}  // namespace tilepipe::sim
