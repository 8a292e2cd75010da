// The handles that a pipeline's views give out. A handle is the right to use one stage's tiles.
// It moves but does not copy, and the simulator reports a tile that is used after it has ended.
#pragma once

#include <tilepipe/pipeline/barrier.h>
#include <tilepipe/pipeline/cluster.h>
#include <tilepipe/pipeline/concepts.h>
#include <tilepipe/pipeline/payload.h>
#include <tilepipe/runtime/isa/cp_async.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {

// Hands a stage on, as `std::move` does, which NVRTC lacks: `mma.add(move(stage))`.
template <class Handle>
  requires(!__is_constructible(Handle, const Handle&))
constexpr Handle&& move(Handle& handle) {
  return static_cast<Handle&&>(handle);
}

// The threads on one side of a ring. A `Link` derives this from a role.
struct RingSide {
  int threads = 1;  // 1: each calling thread acts alone. More: whole warps, which arrive once each.
  int first_warp = 0;
  int teams = 1;  // The side has this many teams of `threads`, which take whole stages in turn.
  bool writes = false;  // A consumer that may store to its tiles.

  constexpr int arrivals() const { return threads == 1 ? 1 : threads / kWarpThreads; }
};

namespace detail {

template <class R> constexpr RingSide side_of(int first_warp = 0, bool writes = false) {
  return {R::kThreads / R::kShape.teams, first_warp, R::kShape.teams, writes};
}

// A pipeline as role R uses it. This is only ever a type: views and handles point at the pipeline.
template <class Pipe, class R, int FirstWarp = 0, bool Writes = false> struct SeenBy : Pipe {
  static constexpr bool kWired = true;
  static constexpr RingSide kProducer{R::kThreads, FirstWarp};
  static constexpr RingSide kConsumer = side_of<R>(FirstWarp, Writes);
};
template <class Pipe> struct Behind : Identity<Pipe> {};
template <class Pipe, class R, int FirstWarp, bool Writes>
struct Behind<SeenBy<Pipe, R, FirstWarp, Writes>> : Identity<Pipe> {};
template <class Pipe> using StateOf = typename Behind<Pipe>::Type;

// Whether the threads of a producer only start copies for these boxes, and store nothing.
template <int Threads, class... Boxes>
inline constexpr bool kOnlyCopies = ((Boxes::kTmaBytes > 0 || AsyncBox<Boxes>) && ...) &&
                                    (Threads == 1 || (AsyncBox<Boxes> || ...));

// What the two handles share. `Pipe` is an `InputTilePipeline` or a `Link`.
template <class Pipe, bool Consumes> class StageHandle {
  using Payload = typename Pipe::PayloadType;

 public:
  StageHandle(const StageHandle&) = delete;
  StageHandle& operator=(const StageHandle&) = delete;

  // The index of this group of tiles, and of its barriers.
  constexpr u32 stage() const {
    // The caller may load from arrays of its own at this index, which no lease would notice.
    if constexpr (Consumes) pipe_->consumer_loads = true;
    return stage_;
  }

  // Tile I of the payload, for member `j` of the group.
  template <int I> constexpr auto tile(int j = 0, Site site = Site::here()) const {
    static_assert(I < Payload::kTiles, "The payload has no such tile.");
    isa::require_inside(j >= 0 && j < Pipe::k_group_size, "j is outside the stage's group", site);
    const auto arrays = pipe_->arrays();
    auto view = member<I>(arrays)[static_cast<int>(stage_) * Pipe::k_group_size + j];
    view.ptr.lease = lease_.noting_loads_in(Consumes ? &pipe_->consumer_loads : nullptr);
    if constexpr (Consumes && !Pipe::kConsumer.writes) {
      return view.read_only();
    } else {
      return view;
    }
  }
  // Its position in its array.
  constexpr u32 tile_index(int j = 0) const {
    return stage_ * Pipe::k_group_size + static_cast<u32>(j);
  }
  // All of them, for a structured binding.
  constexpr auto tiles(int j = 0, Site site = Site::here()) const {
    return tiles_at(IndicesBelow<Payload::kTiles>{}, j, site);
  }

  // The tiles under Mojo's names: A, B and their scales, each or in pairs.
  constexpr auto get_a_tile(int j = 0, Site site = Site::here()) const { return tile<0>(j, site); }
  constexpr auto get_b_tile(int j = 0, Site site = Site::here()) const { return tile<1>(j, site); }
  constexpr auto get_sfa_tile(int j = 0, Site site = Site::here()) const {
    return tile<2>(j, site);
  }
  constexpr auto get_sfb_tile(int j = 0, Site site = Site::here()) const {
    return tile<3>(j, site);
  }
  constexpr auto get_tile(int j = 0, Site site = Site::here()) const {
    return tiles_at(Indices<0, 1>{}, j, site);
  }
  constexpr auto get_sf_tile(int j = 0, Site site = Site::here()) const {
    return tiles_at(Indices<2, 3>{}, j, site);
  }

 protected:
  constexpr explicit StageHandle(const StateOf<Pipe>& pipe) : pipe_(&pipe) {}
  TILEPIPE_DEVICE StageHandle(const StateOf<Pipe>& pipe, u32 stage, Site site)
      : pipe_(&pipe), stage_(stage), held_(true), lease_(isa::Lease::open(site)), site_(site) {}
  ~StageHandle() = default;

  TILEPIPE_DEVICE void take(StageHandle& other) {
    stage_ = other.stage_;
    held_ = other.held_;
    lease_ = other.lease_;
    site_ = other.site_;
    other.held_ = false;
  }
  TILEPIPE_DEVICE void end(Site site) {
    isa::require(held_, "the stage has already been released or moved from", site);
    held_ = false;
    lease_.close(site);
  }

  const StateOf<Pipe>* pipe_;
  u32 stage_ = 0;
  bool held_ = false;
  isa::Lease lease_;
  Site site_;  // Of the `acquire`.

 private:
  template <int... I> constexpr auto tiles_at(Indices<I...> /*which*/, int j, Site site) const {
    return bundle(tile<I>(j, site)...);
  }
};

}  // namespace detail

// An empty stage. Fill it with `load`; or with `add` or ordinary stores, and then `commit`.
template <class Pipe> class ProducerStage : public detail::StageHandle<Pipe, false> {
  using Base = detail::StageHandle<Pipe, false>;
  static constexpr RingSide kSide = Pipe::kProducer;
  static constexpr int kThreads = kSide.threads;

 public:
  TILEPIPE_DEVICE ProducerStage(const detail::StateOf<Pipe>& pipe, u32 stage, Site site)
      : Base(pipe, stage, site) {
    this->lease_.owe_arrival(barrier().address, site);
  }
  ProducerStage(const ProducerStage&) = delete;  // A stage cannot be copied: move it.
  TILEPIPE_DEVICE ProducerStage(ProducerStage&& other) noexcept : Base(*other.pipe_) {
    this->take(other);
  }
  TILEPIPE_DEVICE ~ProducerStage() {
    if (this->held_) this->end(this->site_);
  }

  // Fills the stage from one box for each tile of the payload (see matrix_io.h), and hands it on.
  // The bytes to expect come from the tiles' types.
  template <class First, class... Rest>
  TILEPIPE_DEVICE void load(const First& first, const Rest&... rest) {
    static_assert(Pipe::k_group_size == 1,
                  "This stage is a group: call add(j, boxes...) for each member, then commit().");
    if constexpr (kThreads == 1 && First::kTmaBytes > 0 && ((Rest::kTmaBytes > 0) && ...)) {
      expect_bytes((First::kTmaBytes + ... + Rest::kTmaBytes), first.site);
      start_tma(detail::IndicesBelow<1 + sizeof...(Rest)>{}, 0, first, rest...);
      this->end(first.site);
    } else {
      add(0, first, rest...);
      commit_after<First, Rest...>(first.site);
    }
  }

  // The same for boxes in a `Bundle`.
  template <class... Boxes> TILEPIPE_DEVICE void load(const Bundle<Boxes...>& boxes) {
    load_members(detail::IndicesBelow<sizeof...(Boxes)>{}, boxes);
  }

  // Fills member `j` of the group. A short last group just adds fewer members.
  template <class First, class... Rest>
  TILEPIPE_DEVICE void add(int j, const First& first, const Rest&... rest) const {
    constexpr detail::IndicesBelow<1 + sizeof...(Rest)> kAll;
    constexpr u32 kBytes = (First::kTmaBytes + ... + Rest::kTmaBytes);
    const int warp = this->pipe_->warp() - kSide.first_warp;
    if (kBytes > 0 && (kThreads == 1 || (warp == 0 && isa::elect_one(first.site)))) {
      isa::mbarrier_expect_tx(barrier().address, kBytes, first.site);
      start_tma(kAll, j, first, rest...);
    }
    copy_by_threads(kAll, j, kThreads == 1 ? 0 : warp * kWarpThreads + isa::lane_index(), first,
                    rest...);
    if constexpr ((detail::AsyncBox<First> || ... || detail::AsyncBox<Rest>))
      isa::cp_async_arrive(barrier().address, first.site);
  }

  // Hands the stage to the consumer. Every thread of the role calls it.
  TILEPIPE_DEVICE void commit(Site site = Site::here()) {
    // The consumer may read these stores with TMA or wgmma.
    isa::fence_proxy_async();
    hand_on(site);
  }
  // The same where only such boxes were added, which may need no fence.
  template <class... Boxes> TILEPIPE_DEVICE void commit_after(Site site = Site::here()) {
    if constexpr (detail::kOnlyCopies<kThreads, Boxes...>) return hand_on(site);
    commit(site);
  }

  // For copies that you issue yourself: the stage's `full` barrier, and one arrival with bytes.
  constexpr MbarPtr barrier() const { return this->pipe_->pipeline.producer_mbar(this->stage_); }
  TILEPIPE_DEVICE void expect_bytes(i32 bytes, Site site = Site::here()) const {
    barrier()->expect_bytes(bytes, site);
  }

  // A consumer's call, which does not compile here.
  template <class... Args> constexpr void release(const Args&... /*unused*/) {
    static_assert(detail::kNever<Args...>,
                  "A producer does not release a stage: hand it on with load() or commit().");
  }

 private:
  TILEPIPE_DEVICE void hand_on(Site site) {
    this->end(site);
    if constexpr (kThreads > 1) isa::sync_warp(site);
    if (kThreads == 1 || isa::elect_one(site)) barrier()->arrive(site);
  }

  template <int... I, class Boxes>
  TILEPIPE_DEVICE void load_members(detail::Indices<I...> /*all*/, const Boxes& boxes) {
    load(detail::member<I>(boxes)...);
  }

  template <int... I, class... Boxes>
  TILEPIPE_DEVICE void start_tma(detail::Indices<I...> /*all*/, int j,
                                 const Boxes&... boxes) const {
    static_assert(sizeof...(Boxes) == Pipe::PayloadType::kLoaded,
                  "Give one box for each tile of the payload, in its order.");
    static_assert((TileBox<Boxes, decltype(this->template tile<I>())> && ...),
                  "A stage is loaded from boxes: pass source.at(row, col) for each tile.");
    constexpr ClusterShape kShared = Pipe::kSharedBy;
    constexpr bool kAlongM = ((Boxes::kMulticast == kShared.along_m()) || ...);
    constexpr bool kAlongN = ((Boxes::kMulticast == kShared.along_n()) || ...);
    static_assert(
        ((Boxes::kMulticast == Multicast{} || Boxes::kMulticast == kShared.along_m() ||
          Boxes::kMulticast == kShared.along_n()) &&
         ...) &&
            (Pipe::kPaired && kShared.m > 1 ? !kAlongM : kAlongM || kShared.m == 1) &&
            (kAlongN || kShared.n == 1),
        "The sources' multicast and the Link's cluster disagree: give both the same shape.");
    (boxes.start_tma(this->template tile<I>(j, boxes.site), barrier(), this->pipe_->cluster_rank()),
     ...);
  }

  template <int... I, class... Boxes>
  TILEPIPE_DEVICE void copy_by_threads(detail::Indices<I...> /*all*/, int j, int thread,
                                       const Boxes&... boxes) const {
    (boxes.template copy_by_threads<kThreads>(this->template tile<I>(j, boxes.site), thread), ...);
  }
};

// A full stage, whose tiles are read-only unless its role is `Writing`. It signals `empty` exactly
// once: when it is released, assigned over or destroyed. An MMA keeps reading after its issue, so
// keep the handle until the wait that retires it; the MMA roles do.
//
// A signal does not wait for ordinary loads, so TMA's refill could overtake them. A role that makes
// any from its tiles therefore gets a proxy fence before each signal, and no other role does.
template <class Pipe> class ConsumerStage : public detail::StageHandle<Pipe, true> {
  using Base = detail::StageHandle<Pipe, true>;

 public:
  // Holds nothing yet.
  constexpr explicit ConsumerStage(const detail::StateOf<Pipe>& pipe) : Base(pipe) {}
  TILEPIPE_DEVICE ConsumerStage(const detail::StateOf<Pipe>& pipe, u32 stage, Site site)
      : Base(pipe, stage, site) {
    this->lease_.owe_arrival(mbar().address, site);
  }
  ConsumerStage(const ConsumerStage&) = delete;  // A stage cannot be copied: move it.
  TILEPIPE_DEVICE ConsumerStage(ConsumerStage&& other) noexcept : Base(*other.pipe_) {
    this->take(other);
  }
  TILEPIPE_DEVICE ConsumerStage& operator=(ConsumerStage&& other) noexcept {
    isa::require(this->pipe_ == other.pipe_, "the stages are of different pipelines", other.site_);
    if (this->held_) release(this->site_);
    this->take(other);
    return *this;
  }
  TILEPIPE_DEVICE ~ConsumerStage() {
    if (this->held_) release(this->site_);
  }

  // Move assignment for a handle that is sure to hold nothing, which saves a run-time test.
  TILEPIPE_DEVICE void adopt(ConsumerStage& other) {
    isa::require(this->pipe_ == other.pipe_ && other.held_ && !this->held_,
                 "an MMA role is given stages out of turn", other.site_);
    this->take(other);
  }

  // The stage's `empty` barrier.
  constexpr MbarPtr mbar() const { return this->pipe_->pipeline.consumer_mbar(this->stage_); }

  // Its `full` barrier.
  constexpr MbarPtr full_mbar() const { return this->pipe_->pipeline.producer_mbar(this->stage_); }

  // Gives the stage back to the producer. Every thread of the role calls it.
  TILEPIPE_DEVICE void release(Site site = Site::here()) {
    finish_loads();
    // One lane speaks for the warp, so the others must have finished reading.
    if constexpr (Pipe::kConsumer.threads > 1) isa::sync_warp(site);
    signal(site);
  }

  // The same directly after a collective, such as an MMA's wait, that has already joined the warp.
  TILEPIPE_DEVICE void release_converged(Site site = Site::here()) {
    finish_loads();
    signal(site);
  }

  // The same with no fence, directly after an MMA's wait, for a role that has used every value
  // that it loaded from the stage before that wait. A use waits for its load.
  TILEPIPE_DEVICE void release_after_use(Site site = Site::here()) {
    if constexpr (Pipe::kConsumer.writes) isa::fence_proxy_async();
    isa::assume_loads_over();
    signal(site);
  }

  // Ends the handle where you signal `mbar()` yourself, after a proxy fence if you loaded.
  TILEPIPE_DEVICE void release_without_signal(Site site = Site::here()) { this->end(site); }

  // A producer's calls, which do not compile here.
  template <class... Args> constexpr void load(const Args&... /*unused*/) { refuse<Args...>(); }
  template <class... Args> constexpr void add(const Args&... /*unused*/) { refuse<Args...>(); }
  template <class... Args> constexpr void commit(const Args&... /*unused*/) { refuse<Args...>(); }
  template <class... Args> constexpr void expect_bytes(const Args&... /*unused*/) {
    refuse<Args...>();
  }

 private:
  TILEPIPE_DEVICE void finish_loads() const {
    if (Pipe::kConsumer.writes || this->pipe_->consumer_loads) isa::fence_proxy_async();
  }

  TILEPIPE_DEVICE void signal(Site site) {
    constexpr ClusterShape kShared = Pipe::kSharedBy;
    constexpr bool kAlone = Pipe::kConsumer.threads == 1;
    this->end(site);
    const int lane = kAlone ? 0 : isa::lane_index();
    if constexpr (kShared.peers() == 1) {
      isa::mbarrier_arrive_if(lane == 0, mbar().address, site);
    } else {
      // A lane for each peer, or a lone thread for all in turn.
      TILEPIPE_UNROLL
      for (int turn = 0; turn < (kAlone ? kShared.peers() : 1); ++turn) {
        isa::mbarrier_arrive_in_block_if(lane < kShared.peers(), mbar().address,
                                         kShared.peer(this->pipe_->cluster_rank(), lane + turn),
                                         site);
      }
    }
  }

  template <class... Args> static constexpr void refuse() {
    static_assert(
        detail::kNever<Args...>,
        "This is a producer's call on a consumer's stage: acquire from the producer view.");
  }
};

}  // namespace tilepipe
