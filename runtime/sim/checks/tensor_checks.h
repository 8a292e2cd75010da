// Checks MMAs, their registers and their tiles, and accesses to tensor memory.
//
// A thread's tcgen05 accesses are ordered only after what it knew at its last fence after a
// barrier. So a conflict that its plain knowledge would explain is a missing fence, and any other
// is a race.
#pragma once

#include <tilepipe/runtime/sim/arithmetic/fragments.h>
#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/core/core.h>

namespace tilepipe::sim {

class TensorChecks {
 public:
  TensorChecks(Core& core, AccessChecks& accesses) : core_(core), accesses_(accesses) {}

  void check_instruction(std::span<const MmaOperands> threads, const Culprit& who);
  void check_budget(const Warp& first_warp, const MmaOperands& first, const Culprit& who);
  void check_registers(const isa::detail::RegisterState& state, bool is_read, const Culprit& who);
  void touched_in_flight(const isa::detail::RegisterState& state, bool dying, Site site);
  void check_wgmma_reads(const Warpgroup& warpgroup, const MmaOperands& operands,
                         std::span<const SharedOperand> tiles, Site site);
  void check_tcgen05_reads(Block& block, std::span<const u32> pieces, u32 piece_bytes,
                           const Access& access, Site site);
  void access_tensor_memory(Block& block, std::span<const Thread> threads, const Access& access,
                            const TmemRegions& regions, Site site,
                            std::optional<u64> accumulator = std::nullopt);
  void report_tensor_memory_leak(const Block& block);

 private:
  // What an access by a thread that knows `start` is ordered after, or without `fenced` would be
  // with the fences. An MMA gives its `accumulator`.
  static Knowledge tensor_knowledge(const Thread& thread, const SharedClock& start, bool fenced,
                                    std::optional<u64> accumulator);

  Core& core_;
  AccessChecks& accesses_;
};

}  // namespace tilepipe::sim
