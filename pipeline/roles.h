// Roles, and the wiring between them. A kernel names its roles, links them with pipelines, and
// gives each a function:
//
//   using Load = Role<"load", RoleShape{.threads = 1, .registers = 40}>;
//   using Math = Role<"math", RoleShape{.threads = 256, .registers = 232}>;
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
#include <tilepipe/pipeline/tile_pipeline.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {

struct RoleShape {
  int threads = kWarpThreads;  // 1, for a role that only issues TMA, or whole warps.
  int registers = 0;           // For each thread; 0 keeps the launch's even share.
  int teams = 1;               // A consumer's equal parts, where each stage is for only one.
};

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
  static constexpr RoleShape kShape = Shape;
  static constexpr int kThreads = Shape.threads;
  static constexpr int kWarps = ceil_div(Shape.threads, kWarpThreads);
  TILEPIPE_DEVICE static const char* name() { return Name.text; }

  int warp = 0;

  TILEPIPE_DEVICE int thread() const {
    return kThreads == 1 ? 0 : warp * kWarpThreads + isa::lane_index();
  }
};

namespace detail {

template <class... Functions> struct Overloaded : Functions... {
  using Functions::operator()...;
};

}  // namespace detail

// The roles of each block of a cluster. They take the block's warps in this order.
template <ClusterShape Cluster, class... Members> class ClusterRoles {
  static constexpr int kCount = sizeof...(Members);
  static constexpr bool kMovesRegisters = ((Members::kShape.registers != 0) || ...);

  // Registers move between whole warpgroups, and wgmma needs its four warps aligned.
  static constexpr int first_warp_at(int index) {
    const RoleShape shapes[] = {Members::kShape..., {}};
    int warp = 0;
    for (int i = 0; i <= index; ++i) {
      if (i > 0) warp += ceil_div(shapes[i - 1].threads, kWarpThreads);
      if (kMovesRegisters || shapes[i].threads % kWarpgroupThreads == 0) warp = round_up(warp, 4);
    }
    return warp;
  }
  static constexpr int kWarps = first_warp_at(kCount);

 public:
  static constexpr ClusterShape kCluster = Cluster;
  static constexpr BlockShape kShape{
      .threads = kWarps * kWarpThreads, .cluster = Cluster.size(), .overlaps_previous = true};

  static_assert(kWarps * kWarpThreads <= kMaxBlockThreads,
                "The roles exceed 1024 threads: use fewer.");
  static_assert(Cluster.m >= 1 && Cluster.n >= 1 && Cluster.size() <= kMaxClusterBlocks,
                "A cluster has 1 to 8 blocks.");
  static_assert(!kMovesRegisters || ((Members::kShape.registers != 0) && ...),
                "Give every role its registers, or none.");
  static_assert(((round_up(Members::kWarps, 4) * Members::kShape.registers) + ...) <=
                    kWarps * kShape.launch_registers(),
                "The roles exceed the block's registers: lower a role's registers.");

  template <class R> static constexpr int first_warp() {
    static_assert((static_cast<int>(detail::kSame<R, Members>) + ...) == 1,
                  "List this role once among the kernel's Roles.");
    const bool matches[] = {detail::kSame<R, Members>...};
    int index = 0;
    while (index + 1 < kCount && !matches[index]) ++index;
    return first_warp_at(index);
  }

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

    // One chain of if and else: ptxas honours setmaxnreg only then.
    template <int I, class Body> TILEPIPE_DEVICE void dispatch(const Body& body) const {
      if constexpr (I + 1 < kCount) {
        constexpr int kNext = first_warp_at(I + 1);
        if (warp_ >= kNext) return dispatch<I + 1>(body);
      }
      using R = detail::TypeAt<I, Members...>;
      constexpr int kFirst = first_warp_at(I);
      constexpr int kRegisters = R::kShape.registers;
      if constexpr (kRegisters > kShape.launch_registers()) {
        isa::setmaxnreg_inc<kRegisters>(site_);
      } else if constexpr (kRegisters != 0) {
        isa::setmaxnreg_dec<kRegisters>(site_);
      }
      if constexpr (kFirst + R::kWarps < first_warp_at(I + 1)) {
        if (warp_ >= kFirst + R::kWarps) return;
      }
      if (R::kThreads == 1 && !isa::elect_one(site_)) return;
      isa::name_role(R::name());
      const R role{warp_ - kFirst};
      body(role);
      finish_(role);
    }

    int warp_;
    Finish finish_;
    Site site_;
  };

  // Every thread calls this once, with all the kernel's links, and then `run`.
  template <class First, class... Rest>
  TILEPIPE_DEVICE static auto wire(First& first, Rest&... rest) {
    const auto wired = wire_early(first, rest...);
    wait_for_previous_kernel();
    return wired;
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
    if constexpr (Cluster.size() == 1) {
      isa::sync_block(site);
    } else {
      isa::cluster_arrive_relaxed(site);
      isa::cluster_wait(site);
    }
    const auto finish = [&](auto role) {
      first.finish(role);
      (rest.finish(role), ...);
    };
    return Wired<decltype(finish)>(first.warp(), finish, site);
  }
};

template <class... Members> using Roles = ClusterRoles<ClusterShape{}, Members...>;

// A tile pipeline from role `From` to role `To`. Where its sources multicast, `SharedBy` is the
// team's cluster, and a stage is empty only once every block that it was sent to has released it.
template <class Team, class From, class Pipe, class To, ClusterShape SharedBy = ClusterShape{}>
class Link : public Pipe {
  static_assert(SharedBy == ClusterShape{} || SharedBy == Team::kCluster,
                "A Link is shared by its team's whole cluster, or not at all.");

 public:
  using Producer = InputProducer<Link>;
  using Consumer = InputConsumer<Link>;
  static constexpr RingSide kProducer{From::kThreads, Team::template first_warp<From>()};
  static constexpr RingSide kConsumer{To::kThreads / To::kShape.teams,
                                      Team::template first_warp<To>(), To::kShape.teams};
  static constexpr ClusterShape kSharedBy = SharedBy;

  // Every thread constructs it. `name` is for reports.
  TILEPIPE_DEVICE Link(typename Pipe::Storage& storage, const char* name, Site site = Site::here())
      : Pipe(storage), warp_(isa::warp_index(site)), name_(name), site_(site) {}

  TILEPIPE_DEVICE Producer producer(Site site = Site::here()) {
    isa::require(in_role<From>(), "a role takes the producer view of a link that it does not feed",
                 site);
    return Producer(*this);
  }
  TILEPIPE_DEVICE Consumer consumer(Site site = Site::here()) {
    isa::require(in_role<To>(), "a role takes the consumer view of a link that does not feed it",
                 site);
    return Consumer(*this);
  }

  constexpr int warp() const { return warp_; }
  TILEPIPE_DEVICE static int cluster_rank() { return SharedBy.rank_of_block(isa::block_index()); }

 private:
  friend Team;

  constexpr Site site() const { return site_; }
  template <class R> constexpr bool in_role() const {
    constexpr int kFirst = Team::template first_warp<R>();
    return warp_ >= kFirst && warp_ < kFirst + R::kWarps;
  }
  TILEPIPE_DEVICE void initialise() const {
    constexpr int kFullArrivals = kProducer.arrivals();
    constexpr int kEmptyArrivals = kConsumer.arrivals() * SharedBy.peers();
    this->pipeline.init_mbars(kFullArrivals, kEmptyArrivals, site_);
    this->pipeline.name_mbars(name_, From::name(), To::name());
  }
  template <class R> TILEPIPE_DEVICE void finish(R /*role*/) {
    if constexpr (detail::kSame<R, From> && SharedBy.peers() > 1) Producer(*this).drain(site_);
  }

  int warp_;
  const char* name_;
  Site site_;
};

}  // namespace tilepipe
