// Blackwell's scheduler: the grid has a cluster for each tile, and a running cluster takes over the
// tiles of those that have not started. So no SM waits for one that another kernel has slowed down.
//
//   using Stealing = WorkStealing<Team, Load, Math>;  // Every role that walks the tiles
//   Stealing stealing(smem.stealing);
//   Team::wire(ring, stealing).run(...);
//   for (const auto tile : stealing.walk(role, Tiles(p.schedule))) ...
//
// The range is a `PersistentTiles` or a `WorkQueue`. Any grid is right; a smaller one has more
// tiles for each cluster that is taken over.
#pragma once

#include <tilepipe/pipeline/ring.h>
#include <tilepipe/pipeline/role.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/launch_control.h>

namespace tilepipe {

// `First` is the role that is furthest ahead. It asks for the next tile as it begins one.
template <class Team, class First, class... Others> class WorkStealing {
  static constexpr int kSlots = 2;
  static constexpr int kBlocks = Team::kCluster.size();
  using Answers = SMemArray<u32, 4 * kSlots>;
  using Barriers = SMemArray<SharedMemBarrier, 2 * kSlots>;

 public:
  // For the kernel's `Smem`.
  struct Storage {
    typename Answers::Storage answers;
    typename Barriers::Storage barriers;
  };

  // What `walk` returns.
  template <class R, class Range> class Walk {
    Range range_;
    using Tile = decltype(range_.begin());

   public:
    // It is its own iterator, over the range's tiles.
    TILEPIPE_DEVICE Walk begin() const { return *this; }
    static constexpr int end() { return 0; }
    TILEPIPE_DEVICE Tile operator*() const { return tile_; }
    constexpr bool operator!=(int /*end*/) const { return block_ >= 0; }
    TILEPIPE_DEVICE void operator++() {
      ++tile_;
      skip_finished();
    }

   private:
    friend WorkStealing;
    TILEPIPE_DEVICE Walk(WorkStealing& link, R role, Range range, Site site)
        : range_(range), link_(&link), role_(role), tile_(range.begin()), site_(site) {
      link_->ask(role_, site_);
      skip_finished();
    }
    TILEPIPE_DEVICE void skip_finished() {
      TILEPIPE_NO_UNROLL
      while (!(tile_ != range_.end())) {
        block_ = link_->receive(role_, site_);
        if (block_ < 0) return;
        link_->ask(role_, site_);
        tile_ = range_.begin_of(block_);
      }
    }

    WorkStealing* link_;
    R role_;
    Tile tile_;
    Site site_;
    int block_ = 0;
  };

  // Every thread constructs it, and passes it to `wire` after the links.
  TILEPIPE_DEVICE explicit WorkStealing(Storage& storage)
      : answers_(storage.answers.view()), ring_(storage.barriers.view().ptr) {}

  // The tiles of this cluster and of those that it takes over. Every thread of each role walks them
  // once, to the end.
  template <IsRole R, class Range>
  TILEPIPE_DEVICE Walk<R, Range> walk(R role, Range range, Site site = Site::here()) {
    static_assert(detail::kSame<R, First> || (detail::kSame<R, Others> || ...),
                  "List each role that walks the tiles among the WorkStealing's.");
    return {*this, role, range, site};
  }

  // For `wire`.
  TILEPIPE_DEVICE void initialise() const {
    ring_.init_mbars(1, kBlocks * (First::kWarps + ... + Others::kWarps));
    ring_.name_mbars("stolen work", First::name(), "");
  }
  // The first block must outlive the signals that the others send it.
  template <class R> TILEPIPE_DEVICE void finish(R /*role*/) {
    if constexpr (detail::kSame<R, First> && kBlocks > 1) {
      for (int i = 0; i < kSlots && asks_ && leads(); ++i) {
        ring_.wait_consumer();
        ring_.producer_step();
      }
    }
  }

 private:
  TILEPIPE_DEVICE static bool leads() { return kBlocks == 1 || isa::cluster_rank() == 0; }

  // Each block expects the answer, and the first one asks for it.
  template <class R> TILEPIPE_DEVICE void ask([[maybe_unused]] R role, [[maybe_unused]] Site site) {
    if constexpr (detail::kSame<R, First>) {
      asks_ = role.thread() == 0;
      if (!asks_) return;
      const u32 slot = ring_.producer_stage();
      if (leads()) ring_.wait_consumer(site);
      ring_.producer_mbar(slot)->expect_bytes(16, site);
      if (leads())
        isa::try_cancel(answers_.ptr + 4 * static_cast<int>(slot),
                        ring_.producer_mbar(slot).address, site);
      ring_.producer_step();
    }
  }

  // The first block of the cluster that was taken over, or -1.
  template <class R> TILEPIPE_DEVICE int receive(R /*role*/, Site site) {
    const u32 slot = ring_.consumer_stage();
    ring_.wait_producer(site);
    ring_.consumer_step();
    const int block = isa::cancelled_block(
        (answers_.ptr + 4 * static_cast<int>(slot)).template load<4>(site), site);
    // The next answer comes through the async proxy, and could overtake that load.
    isa::fence_proxy_async();
    if constexpr (R::kThreads > 1) isa::sync_warp(site);
    const bool signals = R::kThreads == 1 || isa::lane_index() == 0;
    if constexpr (kBlocks == 1) {
      isa::mbarrier_arrive_if(signals, ring_.consumer_mbar(slot).address, site);
    } else {
      isa::mbarrier_arrive_in_block_if(signals, ring_.consumer_mbar(slot).address, 0, site);
    }
    return block;
  }

  Answers answers_;
  ProducerConsumerPipeline<kSlots> ring_;
  bool asks_ = false;
};

}  // namespace tilepipe
