// What a kernel tells the simulator about its intent. On a GPU none of it emits an instruction,
// unless the kernel is built for debugging or tracing (see probe.h). Some of it leaves a comment in
// the PTX, which ptxas skips and a `ptx:` device reads.
#pragma once

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/operands.h>
#include <tilepipe/runtime/isa/probe.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::isa {

// Names the calling thread's role. The text must outlive the launch.
TILEPIPE_DEVICE void name_role(const char* name) {
#if TILEPIPE_GPU
  asm volatile("// tilepipe.name_role %0;" ::"l"(name));
  detail::probe_role(name);
#else
  detail::simulator().name_role(name);
#endif
}

// Names a barrier of this block. The texts must outlive the launch.
TILEPIPE_DEVICE void name_barrier(u32 barrier, const BarrierName& name) {
#if TILEPIPE_GPU
  asm volatile("// tilepipe.name_barrier %0, %1, %2, %3, %4;" ::"r"(barrier), "l"(name.owner),
               "l"(name.purpose), "r"(name.stage), "l"(name.supplier));
  detail::probe_barrier(barrier, name);
#else
  detail::simulator().name_barrier(barrier, name);
#endif
}

// From here on this thread, and TMA on its behalf, may load global memory that nothing has written.
// For a tile that hangs over into padding whose values reach no output.
TILEPIPE_DEVICE void allow_unwritten_loads() {
#if TILEPIPE_GPU
  asm volatile("// tilepipe.allow_unwritten_loads;");
#else
  detail::simulator().allow_unwritten_loads();
#endif
}

// States that this warp's ordinary loads from shared memory are over, because an MMA that it has
// waited for depends on their values, or was issued after their use. TMA may then overwrite what
// they read, with no proxy fence. The simulator takes the statement on trust.
TILEPIPE_DEVICE void assume_loads_over() {
#if TILEPIPE_GPU
  asm volatile("// tilepipe.assume_loads_over;");
#else
  detail::simulator().assume_loads_over();
#endif
}

namespace detail {

// States that this thread has recorded an update of these bytes of global memory, which a later
// kernel applies. A store to them from here on would be overtaken by it, and is reported.
TILEPIPE_DEVICE void defer_update(u64 address, u32 bytes, Site site) {
#if TILEPIPE_GPU
  asm volatile("// tilepipe.defer_update %0, %1;" ::"l"(address), "r"(bytes));
#else
  simulator().defer_update(address, bytes, site);
#endif
}

}  // namespace detail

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
  TILEPIPE_DEVICE void owe_arrival(u32, Site) const {}
#else
  u32 id = 0;

  static Lease open(Site site) { return {detail::simulator().open_lease(site)}; }
  void close(Site site) const { detail::simulator().close_lease(id, site); }
  // States that this warp must arrive on the barrier's current phase for what it has leased here. A
  // deadlock on that phase then names this line.
  void owe_arrival(u32 barrier, Site site) const {
    detail::simulator().owe_arrival(id, barrier, site);
  }
#endif

  // A flag of the lease's owner, which every ordinary load sets. The compiler resolves it, and so
  // drops the owner's fence from code that makes no such load.
  bool* loaded = nullptr;

  constexpr void note_load() const {
    if (loaded != nullptr) *loaded = true;
  }
  constexpr Lease noting_loads_in(bool* flag) const {
    Lease lease = *this;
    lease.loaded = flag;
    return lease;
  }
};

}  // namespace tilepipe::isa
