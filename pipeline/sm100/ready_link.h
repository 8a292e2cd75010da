// For stages that another role works on before the MMAs may read them, as in unpacking weights.
//
//   { auto stage = consumer.acquire();  unpack(stage);  ready.signal(); }  // Each warp of `From`
//   { auto stage = consumer.acquire();  ready.wait();  mma.add(move(stage)); }  // The MMA warp
//
// Both roles are consumers of the ring, and so `From` can never be a lap ahead.
#pragma once

#include <tilepipe/pipeline/ring.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/tcgen05.h>

namespace tilepipe {

// One more barrier for each of a ring's `Stages`. Pass it to `wire` after the links.
template <class From, int Stages> class ReadyLink {
  using Barriers = SMemArray<SharedMemBarrier, Stages>;

 public:
  // For the kernel's `Smem`.
  using Storage = typename Barriers::Storage;

  // Every thread constructs it, before wiring.
  TILEPIPE_DEVICE explicit ReadyLink(Storage& storage) : ring_(storage.view().ptr) {}

  // Hands over what this warp has stored for the stage: in tensor memory, after `tcgen05_wait_st`;
  // in shared memory, after `fence_proxy_async`.
  TILEPIPE_DEVICE void signal(Site site = Site::here()) {
    isa::tcgen05_fence_before_thread_sync(site);
    isa::sync_warp(site);
    isa::mbarrier_arrive_if(isa::lane_index() == 0,
                            ring_.producer_mbar(ring_.producer_stage()).address, site);
    ring_.producer_step();
  }
  // Waits until every warp of `From` has signalled the next stage.
  TILEPIPE_DEVICE void wait(Site site = Site::here()) {
    ring_.wait_producer(site);
    ring_.consumer_step();
  }

  // For `wire`.
  TILEPIPE_DEVICE void initialise() const {
    for (int stage = 0; stage < Stages; ++stage) {
      const MbarPtr ready = ring_.producer_mbar(static_cast<u32>(stage));
      ready->init(From::kWarps);
      ready->name({"operands", "ready", stage, From::name()});
    }
  }
  template <class Role> constexpr void finish(Role /*role*/) const {}

 private:
  ProducerConsumerPipeline<Stages> ring_;  // Only its `full` barriers exist.
};

}  // namespace tilepipe
