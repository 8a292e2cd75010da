// Addresses, ordinary loads and stores, atomics, and the matrix moves.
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
  u32 atomic(AtomicOp op, u64 address, u32 value, Site site);
  u64 atomic_update(const MemoryOperand& word, isa::detail::AtomicUpdate update, u64 operand,
                    Site site);
  void move_matrices(const MatrixMove& move, Site site);
  void fence_proxy_async();
  SharedPlace locate(const Thread& thread, u32 address, u32 bytes, u32 alignment, Site site);
  const GlobalMemory::Allocation& locate_global(const Thread& thread, u64 address, u64 bytes,
                                                u32 alignment, Site site);
  // Checks and counts an access, and gives its bytes.
  u8* access(Thread& thread, const MemoryOperand& operand, Agent agent, bool writes, Site site);
  void note_load(Thread& thread, u64 address, Site site);

 private:
  u64 modify(const MemoryOperand& word, isa::detail::AtomicUpdate update, u64 operand, Site site);

  Core& core_;
  AccessChecks& accesses_;
  CollectiveUnit& collectives_;
  absl::flat_hash_map<u64, Clock> released_;  // What an acquire of each global address learns.
};

}  // namespace tilepipe::sim
