// The kernels behind batched.h, in which a block takes one problem.
#pragma once

#include <tilepipe/ops/tile/device/cholesky.h>
#include <tilepipe/ops/tile/device/detail/config.h>
#include <tilepipe/ops/tile/device/fft.h>
#include <tilepipe/ops/tile/device/load_store.h>

namespace tilepipe::detail {

template <class T, int N, bool Lower> struct BatchedCholesky {
  using Params = BatchedParams;
  struct Smem {
    TileStorage<T, N, N> a;
  };
  static constexpr bool kGridStride = false;

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 item, Smem& smem) {
    const auto problem = static_cast<int>(item);
    const auto a = smem.a.view();
    tile_load(a, GlobalMatrix<const T>{p.in}, {}, problem);
    const TileStatus status = tile_cholesky_inplace(a, FillMode<Lower>{});
    tile_store(GlobalMatrix<T>{p.out}, a, {}, problem);
    if (isa::thread_index() == 0) GlobalMatrix<i32>{p.info}(0, problem).store(status.info);
  }
};

// A problem is a row of real and imaginary parts in turn.
template <class T, int N, bool Inverse> struct BatchedFft {
  using Signal = BlockTile<Complex<T>, 1, N>;
  using Params = BatchedParams;
  struct Smem {
    FftScratch<Signal> scratch;
  };
  static constexpr bool kGridStride = false;

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 item, Smem& smem) {
    const Coord row{static_cast<int>(item), 0};
    Signal signal;
    tile_load(signal, GlobalMatrix<const T>{p.in}, row);
    if constexpr (Inverse) {
      tile_ifft(signal, smem.scratch.view());
    } else {
      tile_fft(signal, smem.scratch.view());
    }
    tile_store(GlobalMatrix<T>{p.out}, signal, row);
  }
};

}  // namespace tilepipe::detail
