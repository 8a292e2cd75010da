// Text from a kernel, on the host's standard output.
//
//   if (isa::thread_index() == 0) isa::print_formatted("block %d: %g\n", isa::block_index(), x);
#pragma once

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::isa {

// As `printf`, through PTX's `vprintf`, with at most 32 values. Every calling thread prints. The
// simulator prints at once, and a GPU when the host next waits for it.
#if TILEPIPE_GPU
template <class... Values>
TILEPIPE_DEVICE void print_formatted(const char* format, Values... values) {
  printf(format, values...);
}
#else
// No template, since the compiler checks only the format of a C-style variadic function.
__attribute__((format(printf, 1, 2))) inline void print_formatted(const char* format, ...) {
  __builtin_va_list values;
  __builtin_va_start(values, format);
  detail::simulator().print(format, values);
  __builtin_va_end(values);
}
#endif

}  // namespace tilepipe::isa
