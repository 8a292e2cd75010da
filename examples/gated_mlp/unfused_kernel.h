// What fusing saves: the same activation, over [M, 2N] products that are in memory.
#pragma once

#include "kernel.h"

struct SeparateActivation {
  static constexpr BlockShape kShape{.threads = 256, .blocks_per_sm = 8};
  struct Params {
    GlobalMatrix<const bf16> products;
    GlobalMatrix<bf16> h;
  };
  struct Smem {};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const int row = isa::block_index();
    for (int col = 8 * isa::thread_index(); col < p.h.cols; col += 8 * kShape.threads) {
      const auto gate = p.products(row, col).load<8>();
      const auto up = p.products(row, p.h.cols + col).load<8>();
      Vector<bf16, 8> h;
      TILEPIPE_UNROLL
      for (int i = 0; i < 8; ++i)
        h[i] = isa::cvt<bf16>(silu(isa::cvt<float>(gate[i])) * isa::cvt<float>(up[i]));
      p.h(row, col).store(h);
    }
  }
};
