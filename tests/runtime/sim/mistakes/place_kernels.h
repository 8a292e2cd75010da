// A race in a swizzled tile, for `sim:` and `ptx:` devices alike.
#pragma once

#include <tilepipe/pipeline/barrier.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe::mistakes {

struct TwoWriters {
  using Params = Coord;
  struct Smem {
    SharedMemBarrier full;
    SMemTileArray<bf16, k_major<bf16>(16, 128), 3>::Storage keys;
  };
  static constexpr BlockShape kShape{};

  TILEPIPE_DEVICE static void run(const Params& at, Smem& smem) {
    const auto tile = smem.keys.view()[2];
    // blame: two-writers
    if (isa::thread_index() == 3) tile(at.row, at.col).store(bf16{1});
    isa::sync_warp();
    // blame: two-writers
    if (isa::thread_index() == 70) tile(at.row, at.col).store(bf16{2});
  }
};

}  // namespace tilepipe::mistakes
