// Checks ordinary accesses to memory, the leases of tiles, and that a block outlives its visitors.
#pragma once

#include <map>

#include <tilepipe/runtime/sim/core/core.h>

namespace tilepipe::sim {

class AccessChecks {
 public:
  explicit AccessChecks(Core& core) : core_(core) {}

  // A thread's own access.
  void check_global(const Thread& thread, const GlobalMemory::Allocation& allocation,
                    const MemoryOperand& operand, Agent agent, bool writes, Site site);
  void check_shared(Thread& thread, SharedPlace place, const MemoryOperand& operand, Agent agent,
                    bool writes, Site site);
  // Before an atomic update.
  void check_written(const Thread& thread, const GlobalMemory::Allocation& allocation,
                     const MemoryOperand& word, Site site);
  void refuse_overwriting_barriers(const Thread& thread, SharedPlace place, u32 bytes, Site site);
  void check_other_work(u64 address, u64 bytes, Touch how, const Knowledge& knowledge,
                        const Cluster& cluster, const Culprit& who);
  bool knows_previous_kernels_ended(const Knowledge& knowledge, const Cluster& cluster) const;
  u32 open_lease(Site site);
  void close_lease(u32 lease, Site site);
  void check_lease(const Thread& thread, u32 lease, Site site,
                   std::optional<SharedPlace> place = std::nullopt);
  static void drain_loads(Thread& thread);
  void assume_loads_over() { drain_loads(core_.current()); }
  void fence_global();
  void defer_update(u64 address, u32 bytes, Site site);
  void check_not_deferred(u64 address, u64 bytes, const Culprit& storer);
  void note_visitor(Block& block, const Block::Visitor& visitor);
  void check_exit(Block& block);

 private:
  struct DeferredUpdate {
    u32 bytes;
    Culprit who;
  };

  void check_started(const Thread& thread, SharedPlace place, Site site);
  void report_early_exit(const Block& block, const Block::Visitor& visitor);

  Core& core_;
  std::map<u64, DeferredUpdate> deferred_;  // By the address just past each.
};

}  // namespace tilepipe::sim
