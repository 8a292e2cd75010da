// How the roles of Blackwell's GEMM kernels start, and which work they take.
#pragma once

#include <tilepipe/ops/gemm/device/main_loop.h>
#include <tilepipe/pipeline/schedule/work_stealing.h>

namespace tilepipe::detail {

// In place of `WorkStealing`: each cluster keeps to its own work.
struct NoStealing {
  struct Storage {};

  constexpr explicit NoStealing(Storage& /*none*/) {}
  template <class R, class Range> constexpr Range walk(R /*role*/, Range range) const {
    return range;
  }
  constexpr void initialise() const {}
  template <class R> constexpr void finish(R /*role*/) const {}
};

// A swapped kernel's roles start while the kernel before still runs, so that its weights can load.
template <GemmConfig C, class Team, class... Links>
TILEPIPE_DEVICE auto wire_gemm(Links&... links) {
  if constexpr (C.swapped()) {
    return Team::wire_early(links...);
  } else {
    return Team::wire(links...);
  }
}

// The work of any role but the load role.
template <GemmConfig C, class Stealing, class R, class Queue>
TILEPIPE_DEVICE auto work_of(Stealing& stealing, R role, Queue queue) {
  if constexpr (C.swapped()) wait_and_hold_next_kernel();
  return stealing.walk(role, queue);
}

// The whole load role.
template <GemmConfig C, class Loop, class Ring, class Stealing, class R, class Params>
TILEPIPE_DEVICE void load_work(Ring& ring, Stealing& stealing, R role, typename Loop::Queue queue,
                               const Params& p) {
  if constexpr (C.swapped()) {
    static_assert(!C.steals, "A swapped kernel has too few tiles to steal any.");
    Loop::load_early(ring.producer(), queue, p);
  } else {
    Loop::load(ring.producer(), stealing.walk(role, queue), p);
  }
}

}  // namespace tilepipe::detail
