// A `Link` is a tile pipeline between roles, which derives its arrival counts from them.
//
//   using Ring = Link<Team, Load, Pipe, Math>;                       // ring.consumer()
//   using Both = Link<Team, Load, Pipe, Consumers<Math, Reduce>>;    // ring.consumer(role)
//   using InPlace = Link<Team, Load, Pipe, Writing<Math>>;           // Math may store to its tiles
//
//   Ring ring(smem.ring, "operands");                                // Or from arrays of your own:
//   Ring ring(Pipe(smem.barriers.view(), smem.a.view(), smem.b.view()), "operands");
#pragma once

#include <tilepipe/pipeline/cluster.h>
#include <tilepipe/pipeline/role.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {

// Several roles that each acquire and release every stage of one ring. Any may be `Writing`.
template <class... Each> struct Consumers {};

// A consumer whose tiles are not read-only. Its release has the fence that TMA's refill needs. Call
// the role's `sync()` before another warp, an MMA or a TMA store reads what it wrote.
template <class R> struct Writing {};

// SM100's MMA warp, where it and its twin in the other block of a pair consume each stage as one.
// The pair is the ranks that differ in bit 0. The odd one `Relays` that its half of a stage is
// full, unless a `ReadyLink` tells the even one instead.
template <class R, bool Relays = true> struct Paired {};

namespace detail {

template <class R> struct Grant : Identity<R> {
  static constexpr bool kWrites = false;
};
template <class R> struct Grant<Writing<R>> : Identity<R> {
  static constexpr bool kWrites = true;
};
template <class R, bool Relays> struct Grant<Paired<R, Relays>> : Grant<R> {};

template <class R> inline constexpr bool kIsPaired = false;
template <class R, bool Relays> inline constexpr bool kIsPaired<Paired<R, Relays>> = true;
template <class R> inline constexpr bool kIsRelay = false;
template <class R> inline constexpr bool kIsRelay<Paired<R>> = true;

// The roles' names for a report, as "math and reduce".
template <class... Each> struct JoinedNames {
  static constexpr auto join() {
    char text[((sizeof(Each::kName.text) + 4) + ...)] = {};
    int end = 0;
    const auto add = [&](const char* part) {
      while (*part != 0) text[end++] = *part++;
    };
    ((add(end == 0 ? "" : " and "), add(Each::kName.text)), ...);
    return RoleName(text);
  }
  TILEPIPE_DEVICE static const char* name() { return Role<join(), RoleShape{}>::name(); }
};

template <class To> struct ConsumerList : ConsumerList<Consumers<To>> {};
template <class... Each> struct ConsumerList<Consumers<Each...>> {
  static_assert(sizeof...(Each) >= 1, "A Link feeds at least one role.");
  static constexpr int kCount = sizeof...(Each);
  using First = typename Grant<TypeAt<0, Each...>>::Type;
  using Names = Select<kCount == 1, First, JoinedNames<typename Grant<Each>::Type...>>;
  static constexpr int kArrivals = (side_of<typename Grant<Each>::Type>().arrivals() + ...);
  static constexpr bool kPaired = (kIsPaired<Each> || ...);
  static constexpr bool kRelays = (kIsRelay<Each> || ...);
  template <class R> static constexpr bool kHas = (kSame<R, typename Grant<Each>::Type> || ...);
  template <class R> static constexpr bool kWrites = (kSame<Writing<R>, Each> || ...);
};

}  // namespace detail

// A tile pipeline from role `From` to `To`: a role, a `Writing` or `Paired` one, or several
// `Consumers`. Where its sources multicast, `SharedBy` is the team's cluster, and a stage is empty
// only once every block that it was sent to has released it. A pair shares B with no multicast, so
// its link needs a `SharedBy` only where pairs side by side multicast A.
template <class Team, class From, class Pipe, class To, ClusterShape SharedBy = ClusterShape{}>
class Link : public Pipe {
  static_assert(SharedBy == ClusterShape{} || SharedBy == Team::kCluster,
                "A Link is shared by its team's whole cluster, or not at all.");
  using Fed = detail::ConsumerList<To>;
  static_assert(!Fed::kPaired || (Team::kCluster.m * Team::kCluster.n % 2 == 0 &&
                                  (SharedBy.size() == 1 || SharedBy.m == 2)),
                "A Paired role needs a cluster of an even size, with an m of 2 if it multicasts.");

 public:
  using Producer = InputProducer<Link>;
  using Consumer = InputConsumer<Link>;
  // The link as one among several consumers sees it, for an MMA role's `Ring`; and that one's view.
  template <class R>
  using SeenBy = detail::Select<
      Fed::kCount == 1, Link,
      detail::SeenBy<Link, R, Team::template first_warp<R>(), Fed::template kWrites<R>>>;
  template <class R> using ConsumerOf = InputConsumer<SeenBy<R>>;
  static constexpr bool kWired = true;
  static constexpr RingSide kProducer{From::kThreads, Team::template first_warp<From>()};
  static constexpr RingSide kConsumer = detail::side_of<typename Fed::First>(
      Team::template first_warp<typename Fed::First>(), Fed::template kWrites<typename Fed::First>);
  static constexpr ClusterShape kSharedBy = SharedBy;
  static constexpr bool kPaired = Fed::kPaired;

  // Every thread constructs it, before wiring. `name` is for reports.
  TILEPIPE_DEVICE Link(typename Pipe::Storage& storage, const char* name, Site site = Site::here())
      : Pipe(storage), warp_(isa::warp_index(site)), name_(name), site_(site) {}
  // The same over a pipeline made from arrays of your own. Wiring initialises its barriers.
  TILEPIPE_DEVICE Link(const Pipe& pipe, const char* name, Site site = Site::here())
      : Pipe(pipe), warp_(isa::warp_index(site)), name_(name), site_(site) {}

  // Each side's view, for that role only. It may be taken again and again: the link holds the
  // cursor.
  TILEPIPE_DEVICE Producer producer(Site site = Site::here()) {
    isa::require(in_role<From>(), "a role takes the producer view of a link that it does not feed",
                 site);
    return Producer(*this);
  }
  TILEPIPE_DEVICE Consumer consumer(Site site = Site::here()) {
    static_assert(Fed::kCount == 1, "This Link feeds several roles: call consumer(role).");
    isa::require(in_role<typename Fed::First>(),
                 "a role takes the consumer view of a link that does not feed it", site);
    return Consumer(*this);
  }
  // The same given the role, so that the compiler checks it.
  template <IsRole R> constexpr Producer producer(R /*role*/) {
    static_assert(detail::kSame<R, From>, "This role does not feed this Link.");
    return Producer(*this);
  }
  template <IsRole R> constexpr auto consumer(R /*role*/) {
    static_assert(Fed::template kHas<R>, "This Link does not feed this role.");
    return ConsumerOf<R>(*this);
  }

  // This warp's index in the block, and this block's rank among those that share the link.
  constexpr int warp() const { return warp_; }
  TILEPIPE_DEVICE static int cluster_rank() { return SharedBy.rank_of_block(isa::block_index()); }
  // The blocks that a release of a stage is for, a bit for each rank.
  TILEPIPE_DEVICE static u16 release_mask() {
    constexpr ClusterShape kCluster = Team::kCluster;
    constexpr Multicast kPairs{max_of(SharedBy.m * SharedBy.n, 2), 1};
    const int rank = kCluster.rank_of_block(isa::block_index());
    if constexpr (kPaired) return kPairs.mask(rank);
    return static_cast<u16>(SharedBy.along_m().mask(rank) | SharedBy.along_n().mask(rank));
  }

 private:
  friend Team;

  constexpr Site site() const { return site_; }
  template <class R> constexpr bool in_role() const {
    constexpr int kFirst = Team::template first_warp<R>();
    return warp_ >= kFirst && warp_ < kFirst + R::kWarps;
  }
  TILEPIPE_DEVICE void initialise() const {
    constexpr int kFullArrivals = kProducer.arrivals();
    constexpr int kEmptyArrivals =
        Fed::kArrivals * SharedBy.peers() - (kPaired ? SharedBy.m - 1 : 0);
    // A pair releases a stage once. Its odd block tells the even one when its own half is full.
    const int from_twin = Fed::kRelays && (isa::block_index() & 1) == 0 ? 1 : 0;
    this->pipeline.init_mbars(kFullArrivals + from_twin, kEmptyArrivals, site_);
    this->pipeline.name_mbars(name_, From::name(), Fed::Names::name());
  }
  template <class R> TILEPIPE_DEVICE void finish(R /*role*/) {
    if constexpr (detail::kSame<R, From> && (SharedBy.peers() > 1 || kPaired))
      Producer(*this).drain(site_);
  }

  int warp_;
  const char* name_;
  Site site_;
};

}  // namespace tilepipe
