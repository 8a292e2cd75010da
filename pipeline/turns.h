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

// For a role of two teams that take whole tiles in turn, so that one's epilogue hides behind the
// other's MMAs. For a role of one team it does nothing.
//
//   for (const auto work : queue) {
//     if (!turns.takes_tile(consumer, work.k_tiles())) continue;
//     turns.take();  multiply(...);  turns.pass();  write(...);
//   }
//   turns.finish();
template <class Role, int Teams = Role::kShape.teams> class TileTurns {
 public:
  // Every thread of the role makes one.
  TILEPIPE_DEVICE explicit TileTurns(Role role, Site site = Site::here())
      : turns_(role, site), second_(role.warp >= 4), mine_(second_) {}

  // Whether the next tile is this team's. If not, the consumer steps past its `stages`. The turns
  // keep a team from waiting for a stage that is still a lap ahead.
  template <class Consumer> constexpr bool takes_tile(Consumer consumer, int stages) {
    mine_ = !mine_;
    if (!mine_) consumer.skip(stages);
    return mine_;
  }
  // Around the MMAs of such a tile.
  TILEPIPE_DEVICE void take(Site site = Site::here()) const { turns_.take(site); }
  TILEPIPE_DEVICE void pass(Site site = Site::here()) const { turns_.pass(site); }
  // After the last tile.
  TILEPIPE_DEVICE void finish(Site site = Site::here()) const {
    if (second_ && !mine_) {
      take(site);
      pass(site);
    }
    turns_.finish(site);
  }

 private:
  Turns turns_;
  bool second_;
  bool mine_;
};

// One team takes every tile.
template <class Role> class TileTurns<Role, 1> {
 public:
  constexpr explicit TileTurns(Role /*role*/) {}
  template <class Consumer> constexpr bool takes_tile(Consumer /*consumer*/, int /*stages*/) const {
    return true;
  }
  constexpr void take() const {}
  constexpr void pass() const {}
  constexpr void finish() const {}
};

}  // namespace tilepipe
