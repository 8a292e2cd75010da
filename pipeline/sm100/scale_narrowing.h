// Lets SM100's tensor cores apply f32 block scales that are powers of two. One warp rewrites each
// stage's as the ue8m0 scales of MXFP8, in two more tiles of the payload.
//
//   auto stage = consumer.acquire();  narrow_scales<128, 256>(stage, k);
//   stage.release();  ready.signal();
#pragma once

#include <tilepipe/layout/microscaled.h>
#include <tilepipe/pipeline/epilogue/promotion.h>
#include <tilepipe/pipeline/stage.h>

namespace tilepipe {

// The layout of those tiles, for an operand of `rows` and 128 of K.
constexpr Layout narrowed_scales_layout(int rows) {
  return scale_factor_layout(round_up(rows, kScaleAtomRows), kScaleAtomCols);
}

// A, B and their f32 scales, which are loaded; and those two tiles.
template <class A, class B, class Sfa, class Sfb, class NarrowA, class NarrowB>
struct NarrowedPayload : Payload<A, B, Sfa, Sfb, NarrowA, NarrowB> {
  static constexpr int kLoaded = 4;
};

namespace detail {

// A lane's rows of an atom, which are 32 apart, are 16 adjacent bytes.
template <int Rows, class Wide, class Narrow>
TILEPIPE_DEVICE void narrow_tile(Wide wide, Narrow narrow, int k, Site site) {
  const int lane = isa::lane_index();
  TILEPIPE_UNROLL
  for (int first = 0; first < Rows; first += kScaleAtomRows) {
    Vector<u32, 4> words{};
    TILEPIPE_UNROLL
    for (int i = 0; i < min_of(ceil_div(Rows, kWarpThreads), 4); ++i) {
      const int row = first + i * kWarpThreads + (kSquareScales<Wide> ? 0 : lane & (Rows - 1));
      const bool as_first = i > 0 && kSquareScales<Wide> && Rows / Wide::kRows >= kScaleAtomRows;
      words[i] = as_first ? words[0] : as_ue8m0(block_scale<Rows>(wide, row, k, site)) * 0x01010101;
    }
    narrow(first + lane, 0, site).template as<u32>().store(words, site);
  }
}

}  // namespace detail

// The whole warp calls it, as a `Writing` consumer of a `NarrowedPayload`. The MMA has `RowsA` x
// `RowsB` in this block, and the stage starts at column `k`.
template <int RowsA, int RowsB, class Ring>
TILEPIPE_DEVICE void narrow_scales(const ConsumerStage<Ring>& stage, int k,
                                   Site site = Site::here()) {
  detail::narrow_tile<RowsA>(stage.template tile<2>(0, site), stage.template tile<4>(0, site), k,
                             site);
  detail::narrow_tile<RowsB>(stage.template tile<3>(0, site), stage.template tile<5>(0, site), k,
                             site);
}

}  // namespace tilepipe
