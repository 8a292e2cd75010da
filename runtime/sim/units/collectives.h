// Where threads meet: in a warp, at a named barrier, at the cluster barrier, over registers, and
// with the kernels before and after theirs.
#pragma once

#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/checks/barrier_checks.h>
#include <tilepipe/runtime/sim/core/core.h>

namespace tilepipe::sim {

class CollectiveUnit {
 public:
  CollectiveUnit(Core& core, AccessChecks& accesses, BarrierChecks& barrier_checks)
      : core_(core), accesses_(accesses), barrier_checks_(barrier_checks) {}

  void sync_warp(Site site);
  bool elect(Site site);
  u32 active_lanes(Site site);
  u32 shuffle(u32 value, int source_lane, Site site);
  u32 across_warp(WarpOp op, u32 value, Site site);
  // Waits for those of `members` that have not returned, and gives what each has brought.
  const Exchange& exchange(u32 members, int operation, u64 value, Site site);
  void complete_exchanges(Warp& warp);
  // A barrier that also counts the threads with a true `vote`, and all of them.
  std::pair<int, int> vote_at_barrier(int id, int threads, bool vote, Site site);
  void named_barrier(int id, int threads, bool wait, Site site);
  void cluster_arrive(bool relaxed, Site site);
  void cluster_wait(Site site);
  void set_max_registers(int count, bool grow, Site site);
  void launch_dependents();
  void wait_for_previous_kernels();
  // Blocks until the whole warp has come, and then `action` runs once and must see to its waking.
  void gather(Collective collective, Site site, void* operands, absl::FunctionRef<void()> action);
  void complete_gather(Warp& warp);
  void complete_named_barrier(Block& block, NamedBarrier& barrier);
  void complete_cluster_barrier(Cluster& cluster);

 private:
  void meet(Warp& warp, u32 lanes);
  void grant_registers(Block& block);

  Core& core_;
  AccessChecks& accesses_;
  BarrierChecks& barrier_checks_;
};

}  // namespace tilepipe::sim
