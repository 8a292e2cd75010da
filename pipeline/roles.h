// The wiring between roles. A kernel names its roles (role.h), links them with pipelines (link.h),
// and gives each a function:
//
//   using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
//   using Math = Role<"math", RoleShape{.threads = 256}>;  // Gets the other registers: 232
//   using Team = Roles<Math, Load>;
//   using Ring = Link<Team, Load, Pipe, Math>;
//
//   Ring ring(smem.ring, "operands");
//   Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
//                        [&](Math) { multiply(ring.consumer(), p); });
//
// Wiring gives each role its warps and registers, initialises the barriers with the right counts,
// and keeps a block alive while its cluster still signals it.
#pragma once

#include <tilepipe/pipeline/cluster.h>
#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/link.h>
#include <tilepipe/pipeline/role.h>
#include <tilepipe/pipeline/role_plan.h>

namespace tilepipe {
namespace detail {

template <class... Functions> struct Overloaded : Functions... {
  using Functions::operator()...;
};

}  // namespace detail

// As the first of a kernel's `Roles`: this many blocks share an SM, and so its registers.
template <int Blocks> struct BlocksPerSm {};

// The roles of each block of a cluster. They take the block's warps in this order, and one of whole
// warpgroups starts on a warpgroup. Once any role names its registers, each takes whole warpgroups,
// except that neighbours that fit one warpgroup share it, with the larger of their counts.
template <ClusterShape Cluster, class... Members> class ClusterRoles {
  using List = detail::RoleList<Members...>;
  static constexpr int kCount = List::kCount;
  static constexpr auto kPlan = List::plan();
  static constexpr int kWarps = kPlan.warps();

 public:
  static constexpr ClusterShape kCluster = Cluster;
  // For the kernel's own `kShape`.
  static constexpr BlockShape kShape{.threads = kWarps * kWarpThreads,
                                     .cluster = Cluster.size(),
                                     .blocks_per_sm = List::kBlocksPerSm,
                                     .overlaps_previous = true};

  static_assert(Cluster.m >= 1 && Cluster.n >= 1 && Cluster.size() <= kMaxClusterBlocks,
                "A cluster has 1 to 8 blocks.");
  static_assert(
      detail::RolesMustFit<kShape.threads, kShape.blocks_per_sm, kPlan.asked, kPlan.budget>::kFit);

  // The index in the block of a role's first warp.
  template <class R> static constexpr int first_warp() {
    constexpr int kFirst = kPlan.places[List::template index_of<R>()].first_warp;
    return kFirst;
  }
  // The registers that each thread of a role gets.
  template <class R> static constexpr int registers() {
    constexpr int kMoved = kPlan.places[List::template index_of<R>()].registers;
    constexpr int kAtLaunch = kShape.launch_registers();
    return kMoved == 0 ? kAtLaunch : kMoved;
  }

  // What `wire` returns.
  template <class Finish> class Wired {
   public:
    // One function for each role, in any order, each taking its role.
    template <class... Functions> TILEPIPE_DEVICE void run(Functions... functions) const {
      static_assert(sizeof...(Functions) == kCount, "Give one function for each role.");
      dispatch<0>(detail::Overloaded<Functions...>{functions...});
    }

   private:
    friend ClusterRoles;
    TILEPIPE_DEVICE Wired(int warp, Finish finish, Site site)
        : warp_(warp), finish_(finish), site_(site) {}

    // One chain of if and else: ptxas honours setmaxnreg only then. Roles that share a warpgroup
    // part after it, since all four warps must run the same one.
    template <int I, class Body> TILEPIPE_DEVICE void dispatch(const Body& body) const {
      constexpr detail::RolePlace kPlace = kPlan.places[I];
      if constexpr (kPlace.next_group < kCount) {
        constexpr int kNext = kPlan.places[kPlace.next_group].first_warp;
        if (warp_ >= kNext) return dispatch<kPlace.next_group>(body);
      }
      if constexpr (kPlace.registers > kShape.launch_registers()) {
        isa::setmaxnreg_inc<kPlace.registers>(site_);
      } else if constexpr (kPlace.registers != 0) {
        isa::setmaxnreg_dec<kPlace.registers>(site_);
      }
      enter<I>(body);
    }

    template <int I, class Body> TILEPIPE_DEVICE void enter(const Body& body) const {
      using R = typename List::template At<I>;
      constexpr detail::RolePlace kPlace = kPlan.places[I];
      constexpr int kEnd = kPlace.first_warp + R::kWarps;
      if constexpr (I + 1 < kPlace.next_group) {
        if (warp_ >= kEnd) return enter<I + 1>(body);
      } else if constexpr (kEnd < kPlan.places[I + 1].first_warp) {
        if (warp_ >= kEnd) return;
      }
      if (R::kThreads == 1 && !isa::elect_one(site_)) return;
      isa::name_role(R::name());
      const R role{warp_ - kPlace.first_warp, kPlace.barrier};
      body(role);
      finish_(role);
    }

    int warp_;
    Finish finish_;
    Site site_;
  };

  // Every thread calls this once, with all the kernel's links, and then `run`. It waits for the
  // kernel before this one in the stream, so touch global memory only after it.
  template <class First, class... Rest>
  TILEPIPE_DEVICE static auto wire(First& first, Rest&... rest) {
    const auto wired = wire_early(first, rest...);
    wait_for_previous_kernel();
    return wired;
  }
  // The same for a kernel with no link. With or without links, wiring publishes any barrier that a
  // thread has initialised before it, followed by `isa::fence_mbarrier_init`.
  TILEPIPE_DEVICE static auto wire(Site site = Site::here()) {
    const int warp = isa::warp_index(site);
    publish_barriers(site);
    wait_for_previous_kernel();
    const auto nothing = [](auto /*role*/) {};
    return Wired<decltype(nothing)>(warp, nothing, site);
  }

  // The same, but the roles start while the kernel before may still be running. Each must call
  // `wait_for_previous_kernel` before it touches global memory that is not constant.
  template <class First, class... Rest>
  TILEPIPE_DEVICE static auto wire_early(First& first, Rest&... rest) {
    const Site site = first.site();
    if (first.warp() == kWarps - 1 && isa::elect_one(site)) {
      first.initialise();
      (rest.initialise(), ...);
      isa::fence_mbarrier_init();
    }
    publish_barriers(site);
    const auto finish = [&](auto role) {
      first.finish(role);
      (rest.finish(role), ...);
    };
    return Wired<decltype(finish)>(first.warp(), finish, site);
  }

 private:
  TILEPIPE_DEVICE static void publish_barriers(Site site) {
    if constexpr (Cluster.size() == 1) {
      isa::sync_block(site);
    } else {
      isa::cluster_arrive_relaxed(site);
      isa::cluster_wait(site);
    }
  }
};

// The roles of a kernel with no cluster.
template <class... Members> using Roles = ClusterRoles<ClusterShape{}, Members...>;

}  // namespace tilepipe
