// For a kernel that `overlaps_previous`, and so starts while the one before it in the stream runs.
#pragma once

#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {

// Comes before any access to global memory that is not constant. `wire` calls it for every role.
//
// It lets the next kernel start only after the wait, so that no kernel overlaps more than the one
// directly before it. In the other order, a chain of any length could be running at once.
TILEPIPE_DEVICE void wait_for_previous_kernel() {
  isa::griddepcontrol_wait();
  isa::griddepcontrol_launch_dependents();
}

// The same in two steps, for a kernel that streams from memory: a next kernel that starts early
// would compete for it. Each role waits, and later one thread of the block releases.
TILEPIPE_DEVICE void wait_and_hold_next_kernel() { isa::griddepcontrol_wait(); }
TILEPIPE_DEVICE void release_next_kernel() { isa::griddepcontrol_launch_dependents(); }

}  // namespace tilepipe
