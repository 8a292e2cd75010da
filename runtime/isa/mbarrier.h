// The mbarrier instructions and the fences that go with them, on 32-bit shared addresses.
// `SharedMemBarrier` in pipeline/barrier.h is the typed form.
#pragma once

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/probe.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::isa {

// Sets the arrivals of each phase, 1 to 2^20 - 1, for a barrier of this block.
TILEPIPE_DEVICE void mbarrier_init(u32 barrier, u32 count, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
#else
  detail::simulator().mbarrier_init(barrier, count, site);
#endif
}

// Arrives, and publishes what this thread has written to whoever waits for the phase.
TILEPIPE_DEVICE void mbarrier_arrive(u32 barrier, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
#else
  detail::simulator().mbarrier_update(barrier, {.arrivals = 1}, site);
#endif
}

// On an address from `mapa`. With `.release.cluster` spelled out, ptxas would add a GPU-wide fence.
TILEPIPE_DEVICE void mbarrier_arrive_cluster(u32 barrier, u32 count, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(count)
               : "memory");
#else
  detail::simulator().mbarrier_update(barrier, {.arrivals = count}, site);
#endif
}

// The same two under a predicate. Around a C++ `if` on the lane, the compiler can thread later
// branches through, and ptxas then takes a ring's cursor out of the uniform registers.
TILEPIPE_DEVICE void mbarrier_arrive_if(bool predicate, u32 barrier, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(barrier),
      "r"(static_cast<u32>(predicate))
      : "memory");
#else
  if (predicate) mbarrier_arrive(barrier, site);
#endif
}

// On this block's address of a barrier in block `rank`.
TILEPIPE_DEVICE void mbarrier_arrive_in_block_if(bool predicate, u32 barrier, int rank,
                                                 Site site = Site::here()) {
#if TILEPIPE_GPU
  // The other lanes may name no block. A predicated `mapa` would keep its register alive for ever.
  asm volatile(
      "{.reg .pred p; .reg .b32 remote; setp.ne.u32 p, %2, 0;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier),
      "r"(predicate ? rank : 0), "r"(static_cast<u32>(predicate))
      : "memory");
#else
  if (predicate)
    mbarrier_arrive_cluster(detail::simulator().map_to_block(barrier, rank, site), 1, site);
#endif
}

// Arrives, and lowers the count of every later phase as well.
TILEPIPE_DEVICE void mbarrier_arrive_drop(u32 barrier, u32 count, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("mbarrier.arrive_drop.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(count)
               : "memory");
#else
  detail::simulator().mbarrier_update(barrier, {.arrivals = count, .drop = true}, site);
#endif
}

// Adds bytes that the phase waits for, with no arrival.
TILEPIPE_DEVICE void mbarrier_expect_tx(u32 barrier, u32 bytes, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
#else
  detail::simulator().mbarrier_update(barrier, {.expect_bytes = bytes}, site);
#endif
}

// Counts bytes as delivered, as a copy does when it lands.
TILEPIPE_DEVICE void mbarrier_complete_tx(u32 barrier, u32 bytes, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("mbarrier.complete_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
#else
  detail::simulator().mbarrier_update(barrier, {.complete_bytes = bytes}, site);
#endif
}

// Adds bytes that the phase waits for, and then arrives once.
TILEPIPE_DEVICE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
#else
  detail::simulator().mbarrier_update(barrier, {.arrivals = 1, .expect_bytes = bytes}, site);
#endif
}

// On an address from `mapa`.
TILEPIPE_DEVICE void mbarrier_arrive_expect_tx_cluster(u32 barrier, u32 bytes,
                                                       Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
#else
  mbarrier_arrive_expect_tx(barrier, bytes, site);
#endif
}

// Whether the barrier's phase bit differs from `parity`.
TILEPIPE_DEVICE bool mbarrier_test_wait(u32 barrier, u32 parity, Site site = Site::here()) {
#if TILEPIPE_GPU
  u32 ready;
  asm volatile(
      "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(ready)
      : "r"(barrier), "r"(parity)
      : "memory");
  return ready != 0;
#else
  return detail::simulator().mbarrier_wait(barrier, parity, false, site);
#endif
}

// Blocks while the barrier's phase bit equals `parity`.
TILEPIPE_DEVICE void mbarrier_wait(u32 barrier, u32 parity, Site site = Site::here()) {
#if TILEPIPE_GPU && defined(TILEPIPE_PROBE)
  detail::probed_wait(barrier, parity, site);
#elif TILEPIPE_GPU
  asm volatile(
      "{.reg .pred ready; AGAIN: mbarrier.try_wait.parity.shared.b64 ready, [%0], %1;\n"
      "@!ready bra AGAIN;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else
  detail::simulator().mbarrier_wait(barrier, parity, true, site);
#endif
}

// The same where other blocks of the cluster have stored what the barrier hands over. The wait
// above acquires only this block's stores, and TMA's.
TILEPIPE_DEVICE void mbarrier_wait_cluster(u32 barrier, u32 parity, Site site = Site::here()) {
#if TILEPIPE_GPU
#ifdef TILEPIPE_PROBE
  detail::probed_wait(barrier, parity, site);
#endif
  asm volatile(
      "{.reg .pred ready;\n"
      "AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared.b64 ready, [%0], %1;\n"
      "@!ready bra AGAIN;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else
  mbarrier_wait(barrier, parity, site);
#endif
}

// Lets a relaxed cluster barrier publish this thread's `mbarrier_init`s.
TILEPIPE_DEVICE void fence_mbarrier_init() {
#if TILEPIPE_GPU
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#else
  detail::simulator().fence_mbarrier_init();
#endif
}

// TMA and wgmma reach shared memory through the async proxy, which can miss ordinary stores and
// overtake ordinary loads. Each thread that made some calls this before it hands the memory over.
TILEPIPE_DEVICE void fence_proxy_async() {
#if TILEPIPE_GPU
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#else
  detail::simulator().fence_proxy_async();
#endif
}

// The same for global memory that this launch wrote with ordinary stores or atomics, before TMA or
// a bulk copy touches it. Any thread on the way may call it: the one that stored, before it
// signals, or the one that issues the copy, after its wait. It orders no threads by itself.
TILEPIPE_DEVICE void fence_proxy_async_global() {
#if TILEPIPE_GPU
  asm volatile("fence.proxy.async.global;" ::: "memory");
#else
  detail::simulator().fence_proxy_async_global();
#endif
}

}  // namespace tilepipe::isa
