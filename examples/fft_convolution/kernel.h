// Convolves each of a batch of complex signals with one filter, by multiplying their spectra. A
// signal never leaves the block between its load and its store.
#pragma once

#include <tilepipe/ops/tile/device/operations.h>

using namespace tilepipe;

struct FftConvolution {
  // Loads pad with zeros, so a result of up to this many points does not wrap round.
  static constexpr int kN = 1024;
  using Signal = BlockTile<Complex<float>, 1, kN>;

  // Rows of real and imaginary parts in turn.
  struct Params {
    GlobalMatrix<const float> signals;
    GlobalMatrix<const float> filter;
    GlobalMatrix<float> out;
  };
  struct Smem {
    FftScratch<Signal> scratch;
  };

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 item, Smem& smem) {
    const Coord row{static_cast<int>(item), 0};
    Signal signal;
    Signal filter;
    tile_load(signal, p.signals, row);
    tile_load(filter, p.filter);
    tile_fft(signal, smem.scratch.view());
    tile_fft(filter, smem.scratch.view());
    // Neither transform normalises.
    tile_map(signal, signal, filter, [](auto x, auto h) { return x * h * (1.0F / kN); });
    tile_ifft(signal, smem.scratch.view());
    tile_store(p.out, signal, row);
  }
};
