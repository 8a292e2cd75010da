// How reports name a byte of memory.
#pragma once

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/sim/core/global_memory.h>
#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

Report::Place shared_place(SharedPlace place);
// The address must be inside a buffer.
Report::Place global_place(const GlobalMemory& memory, u64 address);
// `byte` counts along the lanes, one after another.
Report::Place tensor_place(u64 byte);

}  // namespace tilepipe::sim
