// How f32 block scales travel through a pipeline on Hopper: one for each 1 x 128 of A, and one for
// each 128 x 128 of B.
//
//   stage.load(p.a.at(row, k), p.b.at(col, k),
//              a_scales_at(p.sfa, row, k), b_scales_at(p.sfb, col, k));
//
// A's scales are bound transposed, as [K / 128, M]; B's as [N / 128, K / 128].
#pragma once

#include <tilepipe/layout/layout.h>

namespace tilepipe {

// The columns of K that share a scale, and for B the rows too.
inline constexpr int kScaleBlock = 128;
// A TMA box is at least 16 bytes wide, so B's scale comes with its neighbours along K.
inline constexpr int kScaleWindow = 4;

// For a stage of `blocks` times 128 of K.
constexpr Layout a_scale_layout(int tile_m, int blocks = 1) {
  return Layout::row_major(blocks, tile_m);
}

// As many rows as a tile can touch: one of 192 columns may start in the middle of a block.
constexpr Layout b_scale_layout(int tile_n) {
  const int latest_start = kScaleBlock - detail::gcd(tile_n, kScaleBlock);
  return Layout::row_major(ceil_div(latest_start + tile_n, kScaleBlock), kScaleWindow);
}

// For a `HalvesSource`, with each half where TMA can write it.
constexpr Layout halves_scale_layout() {
  return Layout::tuple(Layout::leaf(2, 32), Layout::leaf(kScaleWindow, 1));
}

namespace detail {
constexpr int scale_index(int element) { return element >> 7; }
}  // namespace detail

// The scales of the tile of A, or of B, that starts at (row, k).
template <class Source>
constexpr auto a_scales_at(const Source& scales, int row, int k, int batch = 0,
                           Site site = Site::here()) {
  return scales.at(detail::scale_index(k), row, batch, site);
}
template <class Source>
constexpr auto b_scales_at(const Source& scales, int row, int k, int batch = 0,
                           Site site = Site::here()) {
  return scales.at(detail::scale_index(row), detail::scale_index(k) & -kScaleWindow, batch, site);
}

}  // namespace tilepipe
