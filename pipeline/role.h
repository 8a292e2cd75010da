// A role: the threads of a block that do one job, such as loading or multiplying. roles.h wires
// several together, and gives each role's function a value of its type.
//
//   using Math = Role<"math", RoleShape{.threads = 256}>;
//   [&](Math role) {
//     store_tile(warp_rows(tile, role.warp), sums);
//     role.sync();
//     if (role.elect()) p.out.store(tile, row, col);
//   }
#pragma once

#include <tilepipe/pipeline/named_barriers.h>
#include <tilepipe/runtime/isa/annotate.h>
#include <tilepipe/runtime/isa/mbarrier.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {

// The size of a role.
struct RoleShape {
  int threads = kWarpThreads;  // 1, for a role that only issues TMA, or whole warps.
  int registers = 0;           // For each thread. Roles with 0 share evenly what the others leave.
  int teams = 1;               // A consumer's equal parts, where each stage is for only one.
};

// A string literal as a template argument.
template <int Length> struct RoleName {
  char text[Length] = {};

  constexpr RoleName(const char (&name)[Length]) {  // NOLINT(google-explicit-constructor)
    for (int i = 0; i < Length; ++i) text[i] = name[i];
  }
};

// A role's function takes one of these, which says where the thread is in its role.
template <RoleName Name, RoleShape Shape> struct Role {
  static_assert(Shape.threads == 1 || (Shape.threads > 0 && Shape.threads % kWarpThreads == 0),
                "A role has 1 thread or a multiple of 32.");
  static_assert(Shape.registers == 0 ||
                    (Shape.registers >= 24 && Shape.registers <= 256 && Shape.registers % 8 == 0),
                "A role's registers are a multiple of 8 from 24 to 256.");
  static constexpr auto kName = Name;
  static constexpr RoleShape kShape = Shape;
  static constexpr int kThreads = Shape.threads;
  static constexpr int kWarps = ceil_div(Shape.threads, kWarpThreads);
  static constexpr int kTeamWarps = ceil_div(kWarps, Shape.teams);
  // The named barriers that it takes: one for each team, and for each warpgroup of a larger team.
  static constexpr int kBarriers =
      kTeamWarps == 1 ? 0 : Shape.teams + (kTeamWarps > 4 ? kWarps / 4 : 0);
  TILEPIPE_DEVICE static const char* name() { return Name.text; }

  int warp = 0;                        // This warp's index in the role.
  int barrier = NamedBarriers::kLast;  // Its named barriers count down from this one.

  // This thread's index in the role, and its warpgroup's.
  TILEPIPE_DEVICE int thread() const {
    return kThreads == 1 ? 0 : warp * kWarpThreads + isa::lane_index();
  }
  constexpr int warpgroup() const { return warp >> 2; }

  // True in one thread of the role, the same one each time. Whole warps call it.
  TILEPIPE_DEVICE bool elect(Site site = Site::here()) const {
    return kThreads == 1 || (warp == 0 && isa::elect_one(site));
  }

  // Waits for the whole role, or where it has several teams, for this one. What any of them has
  // stored to shared memory can then be read by all, also with an MMA or TMA. A kernel that calls
  // it holds all 16 named barriers, so at most 4 of its blocks share a Hopper SM.
  TILEPIPE_DEVICE void sync(Site site = Site::here()) const {
    meet<kTeamWarps>(Shape.teams == 1 ? 0 : warp / kTeamWarps, site);
  }
  // The same for this thread's warpgroup alone.
  TILEPIPE_DEVICE void sync_warpgroup(Site site = Site::here()) const {
    static_assert(kTeamWarps % 4 == 0, "This role is not of whole warpgroups: call sync().");
    meet<4>((kTeamWarps > 4 ? Shape.teams : 0) + warpgroup(), site);
  }

 private:
  template <int Warps> TILEPIPE_DEVICE void meet([[maybe_unused]] int index, Site site) const {
    isa::fence_proxy_async();
    if constexpr (Warps > 1) {
      isa::require(barrier - index >= NamedBarriers::kFirstFree,
                   "the roles need more than the block's 16 named barriers", site);
      isa::bar_sync(barrier - index, Warps * kWarpThreads, site);
    } else if constexpr (kThreads > 1) {
      isa::sync_warp(site);
    }
  }
};

// Any `Role`.
template <class R>
concept IsRole = R::kTeamWarps > 0;

}  // namespace tilepipe
