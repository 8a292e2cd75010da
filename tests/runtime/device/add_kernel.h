// The least kernel that shows whether, and how often, it ran.
#pragma once

#include <tilepipe/runtime/isa/memory.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe::testing {

// Each block adds to its own number.
template <int Threads, int Cluster> struct AddKernel {
  struct Params {
    GlobalPtr<i32> numbers;
    i32 addend;
  };
  struct Smem {};
  static constexpr BlockShape kShape{.threads = Threads, .cluster = Cluster};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const GlobalPtr<i32> mine = p.numbers + isa::block_index();
    if (isa::thread_index() == 0) mine.store(mine.load() + p.addend);
  }
};

using Add = AddKernel<kWarpThreads, 2>;

}  // namespace tilepipe::testing
