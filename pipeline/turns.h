// Makes the two warpgroups of a role take turns, so that one's MMAs run while the other does its
// arithmetic in registers.
//
//   Turns turns(role);
//   for (...) { turns.take();  mma_async(...);  mma_commit();  turns.pass();  softmax(...); }
//   turns.finish();
//
// Both must take the same number of turns. It uses two of named_barriers.h.
#pragma once

#include <tilepipe/pipeline/named_barriers.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {

class Turns {
 public:
  template <class Role>
  TILEPIPE_DEVICE explicit Turns(Role role, Site site = Site::here()) : warpgroup_(role.warp >> 2) {
    static_assert(Role::kThreads == kThreads, "Turns are for a role of two warpgroups.");
    if (warpgroup_ == 1) pass(site);
  }

  TILEPIPE_DEVICE void take(Site site = Site::here()) const {
    isa::bar_sync(NamedBarriers::kFirstTurn + warpgroup_, kThreads, site);
  }
  TILEPIPE_DEVICE void pass(Site site = Site::here()) const {
    isa::bar_arrive(NamedBarriers::kSecondTurn - warpgroup_, kThreads, site);
  }
  // Meets the last `pass`, so that no barrier is left half arrived.
  TILEPIPE_DEVICE void finish(Site site = Site::here()) const {
    if (warpgroup_ == 0) take(site);
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  int warpgroup_;
};

}  // namespace tilepipe
