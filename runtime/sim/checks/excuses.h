// The races that are only warnings in a foreign kernel: PTX forbids them, but shipped libraries
// have them and work. Each function gives the reason for the report, or null for an error.
#pragma once

#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

// For any memory. `same_bytes`: an ordinary store writes what is there already.
const char* excuse_for_race(const History::Visit& visit, const Access& earlier, bool same_bytes);
// For shared memory: one lane has signalled for its whole warp, with no sync of the warp before.
const char* excuse_by_lockstep(const History::Visit& visit, const Access& earlier,
                               Cluster& cluster);
// For shared and tensor memory. `clock` is what the relaxed barriers before the visit would tell.
const char* excuse_by_relaxed_barrier(const SharedClock& clock, Moment earlier);

}  // namespace tilepipe::sim
