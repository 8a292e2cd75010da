// Kernels that print, for `sim:` and `ptx:` devices alike.
#pragma once

#include <tilepipe/pipeline/print.h>
#include <tilepipe/pipeline/register_tile.h>
#include <tilepipe/pipeline/smem.h>

namespace tilepipe::mistakes {

// Exact in bf16 for 16 x 16.
constexpr int printed_value(int row, int col) { return 16 * row - col; }

struct PrintsTiles {
  using Params = bool;  // Whether the printing thread waits for the others.
  struct Smem {
    SMemTileArray<bf16, k_major<bf16>(16, 16, 32), 2>::Storage swizzled;
    SMemTileArray<i32, Layout::col_major(3, 11), 1>::Storage ragged;
  };
  static constexpr BlockShape kShape{.threads = 2 * kWarpThreads};

  template <class View, class Convert>
  TILEPIPE_DEVICE static void fill(View tile, Convert convert) {
    for (int i = isa::thread_index(); i < View::kSize; i += kShape.threads) {
      const Coord at{i / View::kCols, i % View::kCols};
      tile(at.row, at.col).store(convert(printed_value(at.row, at.col)));
    }
  }

  TILEPIPE_DEVICE static void run(const Params& waits, Smem& smem) {
    fill(smem.swizzled.view()[1],
         [](int value) { return isa::cvt<bf16>(static_cast<float>(value)); });
    fill(smem.ragged.view()[0], [](int value) { return value * 10'000'001; });
    if (waits) isa::sync_block();
    if (isa::thread_index() == 0) {
      // blame: prints-too-early
      print("swizzled", smem.swizzled.view()[1]);
      print("ragged", smem.ragged.view()[0].read_only());
    }
    isa::sync_block();
    if (isa::thread_index() < kWarpThreads) return;
    RegisterTile<float, 16> sums;
    TILEPIPE_UNROLL
    for (int i = 0; i < sums.kElements; ++i) {
      const Coord at = AccumulatorMap::coord(isa::lane_index(), i);
      sums[i] = static_cast<float>(printed_value(at.row, at.col)) / 4;
    }
    print("sums", sums);
    print("packed", convert<bf16>(sums));
  }
};

struct PrintsFormats {
  using Params = int;  // -5
  struct Smem {};
  static constexpr BlockShape kShape{.threads = 1};

  TILEPIPE_DEVICE static void run(const Params& x, Smem& /*smem*/) {
    isa::print_formatted("100%% plain\n");
    isa::print_formatted("%d %u %#x %ld %hu|%c%-4s|%*d|%*.*f %e\n", x, static_cast<u32>(x), 32U,
                         i64{x} << 33, static_cast<u16>(x), 'z', "ab", 4, x, 6, 2, x / 4.0, 0.5);
  }
};

}  // namespace tilepipe::mistakes
