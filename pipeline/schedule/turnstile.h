// Lets blocks change the same global memory in a fixed order, so that their sums are repeatable.
//
//   const Turnstile turnstile{counter};  // 0 at the launch
//   turnstile.wait(turn);
//   p.sums.reduce(tile, row, col);
//   turnstile.pass(turn);
//
// One thread of each block makes the calls and the accesses between them. Give lower turns to
// blocks of lower index: those start first, and a block must not wait for one that has no room to
// start.
#pragma once

#include <tilepipe/runtime/isa/atomic.h>
#include <tilepipe/runtime/isa/bulk.h>
#include <tilepipe/runtime/isa/mbarrier.h>
#include <tilepipe/runtime/isa/tma.h>

namespace tilepipe {

struct Turnstile {
  GlobalPtr<u32> counter;

  // Returns once turn `turn - 1` has been passed on. What that wrote is then visible, also to TMA.
  TILEPIPE_DEVICE void wait(int turn, Site site = Site::here()) const {
    while (isa::ld_acquire(counter, site) != static_cast<u32>(turn)) {
    }
    isa::fence_proxy_async_global();
  }
  // Waits until this thread's TMA stores have been written, and lets the next turn in.
  TILEPIPE_DEVICE void pass(int turn, Site site = Site::here()) const {
    isa::tma_store_wait<0>(site);
    isa::fence_proxy_async_global();
    isa::st_release(counter, static_cast<u32>(turn) + 1, site);
  }
};

}  // namespace tilepipe
