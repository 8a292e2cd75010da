// What a kernel tells the simulator about its intent, for better reports. On a GPU none of it
// emits an instruction, unless the kernel is built for debugging or tracing (see probe.h).
#pragma once

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/operands.h>
#include <tilepipe/runtime/isa/probe.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::isa {

// Names the calling thread's role. The text must outlive the launch.
TILEPIPE_DEVICE void name_role(const char* name) {
#if TILEPIPE_GPU
  detail::probe_role(name);
#else
  detail::simulator().name_role(name);
#endif
}

// Names a barrier of this block. The texts must outlive the launch.
TILEPIPE_DEVICE void name_barrier(u32 barrier, const BarrierName& name) {
#if TILEPIPE_GPU
  detail::probe_barrier(barrier, name);
#else
  detail::simulator().name_barrier(barrier, name);
#endif
}

// From here on this thread, and TMA on its behalf, may load global memory that nothing has written.
// For a tile that hangs over into padding whose values reach no output.
TILEPIPE_DEVICE void allow_unwritten_loads() {
#if !TILEPIPE_GPU
  detail::simulator().allow_unwritten_loads();
#endif
}

// Ends a simulated launch with an out-of-bounds report unless `inside`.
constexpr void require_inside(bool inside, const char* sentence, Site site = Site::here()) {
#if !TILEPIPE_GPU
  if (!inside) detail::simulator().out_of_bounds(sentence, site);
#endif
}

// Ends a simulated launch with a misuse report unless `condition`.
constexpr void require(bool condition, const char* sentence, Site site = Site::here()) {
#if !TILEPIPE_GPU
  if (!condition) detail::simulator().misuse(sentence, site);
#endif
}

// A thread's right to some shared memory for a while. Pointers carry it, and the simulator reports
// an access through one whose lease is closed. The default lease never ends.
struct Lease {
#if TILEPIPE_GPU
  TILEPIPE_DEVICE static Lease open(Site) { return {}; }
  TILEPIPE_DEVICE void close(Site) const {}
#else
  u32 id = 0;

  static Lease open(Site site) { return {detail::simulator().open_lease(site)}; }
  void close(Site site) const { detail::simulator().close_lease(id, site); }
#endif
};

}  // namespace tilepipe::isa
