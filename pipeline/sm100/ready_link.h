// For stages that another role works on before the MMAs may read them, as in unpacking weights.
//
//   unpack(ring.consumer(role).acquire());  ready.signal();  // Each warp of `From`
//   mma.add(ready.acquire(ring, role));                      // The MMA warp
//
// Both roles are consumers of the ring, and so `From` can never be a lap ahead. In a pair, both
// blocks signal the even one: its MMA warp is `Paired<R, false>`, and the odd one's takes no
// stages.
#pragma once

#include <tilepipe/pipeline/ring.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/tcgen05.h>

namespace tilepipe {

// One more barrier for each of a ring's `Stages`. Pass it to `wire` after the links.
template <class From, int Stages, int Blocks = 1> class ReadyLink {
  using Barriers = SMemArray<SharedMemBarrier, Stages>;

 public:
  // For the kernel's `Smem`.
  using Storage = typename Barriers::Storage;

  // Every thread constructs it, before wiring.
  TILEPIPE_DEVICE explicit ReadyLink(Storage& storage) : barriers_(storage.view()) {}

  // Hands over what this warp has stored for its next stage: in tensor memory, after
  // `tcgen05_wait_st`; in shared memory, after `fence_proxy_async`.
  TILEPIPE_DEVICE void signal(Site site = Site::here()) {
    isa::tcgen05_fence_before_thread_sync(site);
    isa::sync_warp(site);
    const bool signals = isa::lane_index() == 0;
    if constexpr (Blocks == 1) {
      isa::mbarrier_arrive_if(signals, barriers_[next_].address, site);
    } else {
      isa::mbarrier_arrive_in_block_if(signals, barriers_[next_].address, isa::cluster_rank() & -2,
                                       site);
    }
    next_ = next_ + 1 == Stages ? 0 : next_ + 1;
  }
  // The ring's next stage, once every warp of `From` has signalled it.
  template <class Ring, class Role>
  [[nodiscard]] TILEPIPE_DEVICE auto acquire(Ring& ring, Role role,
                                             Site site = Site::here()) const {
    static_assert(Ring::num_group_stages == Stages, "A ReadyLink has as many stages as its ring.");
    barriers_[static_cast<int>(ring.consumer_stage())]->wait(ring.pipeline.consumer_phase(), site);
    return ring.consumer(role).acquire_if_needed(true, site);
  }

  // For `wire`.
  TILEPIPE_DEVICE void initialise() const {
    for (int stage = 0; stage < Stages; ++stage) {
      barriers_[stage]->init(From::kWarps * Blocks);
      barriers_[stage]->name({"operands", "ready", stage, From::name()});
    }
  }
  template <class Role> constexpr void finish(Role /*role*/) const {}

 private:
  Barriers barriers_;
  int next_ = 0;
};

}  // namespace tilepipe
