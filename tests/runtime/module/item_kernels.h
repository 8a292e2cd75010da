// Per-item kernels that show who ran each item.
#pragma once

#include <tilepipe/runtime/isa/items.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe::testing {

// Each item from `first` on adds 1 more than its thread's place in the grid, unless it is
// `skipped`.
struct Mark {
  struct Params {
    GlobalPtr<i64> marks;
    i64 first = 0;
    int skipped = -1;
  };

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    if (i < p.first || i == p.skipped) return;
    const GlobalPtr<i64> mine = p.marks + (i - p.first);
    mine.store(mine.load() + 1 + i64{isa::block_index()} * isa::block_threads() +
               isa::thread_index());
  }
};

struct MarkLean : Mark {
  static constexpr bool kGridStride = false;
  static constexpr bool kEnableBackward = false;
};

// A block reverses each row through shared memory.
struct Reverse {
  static constexpr int kWidth = kModuleOptions.block_dim;
  struct Params {
    GlobalPtr<i32> rows;
    u8 odd_size = 0;
  };
  struct Smem {
    i32 row[kWidth];
  };

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 i, Smem& smem) {
    const SharedPtr<i32> row{isa::shared_address(&smem)};
    const int thread = isa::thread_index();
    const GlobalPtr<i32> mine = p.rows + (i * kWidth + thread);
    (row + thread).store(mine.load());
    isa::sync_block();
    mine.store((row + (kWidth - 1 - thread)).load());
  }
};

}  // namespace tilepipe::testing
