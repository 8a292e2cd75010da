// PTX's system call `vprintf`.
#pragma once

#include <tilepipe/runtime/sim/ptx/context.h>

namespace tilepipe::sim::ptx {

// Both addresses are generic: of the format, and of its values, each aligned to its size. Writes to
// standard output, and returns how many values it took.
int print_formatted(Context& thread, u64 format, u64 values);

}  // namespace tilepipe::sim::ptx
