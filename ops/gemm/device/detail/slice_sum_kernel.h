// Ends a product whose slices of K were left in the workspace: it sums them in order, takes the
// epilogue's steps, and writes D. A warp takes 16 x 16 elements, laid out as an accumulator's.
#pragma once

#include <tilepipe/ops/gemm/device/fused.h>
#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/load/global_matrix.h>
#include <tilepipe/pipeline/schedule/scheduler.h>

namespace tilepipe::detail {

struct SliceSumParams {
  static constexpr Coord kBlock{kWarpRows, 64};

  MatrixHandle slices;  // f32 [slices, M, N], with N rounded up to 4
  MatrixHandle d;
  EpilogueParams epilogue;
};

template <DType Output, EpilogueConfig E, class Custom = NoStep> struct SliceSum {
  static constexpr int kCols = 16;
  static constexpr Coord kBlock = SliceSumParams::kBlock;
  static constexpr BlockShape kShape{.threads = kBlock.col / kCols * kWarpThreads,
                                     .overlaps_previous = true};
  using Tile = WarpgroupTile<float, kWarpgroupRows, kCols>;

  using Params = SliceSumParams;
  struct Smem {};

  TILEPIPE_DEVICE static Tile sum(const Params& p, Coord origin) {
    constexpr int kPairs = Tile::Chunk::kPairs;
    constexpr int kInFlight = 4;  // Slices
    const GlobalMatrix<const float> slices{p.slices};
    Tile total;
    auto& sums = total.chunks[0];
    TILEPIPE_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) sums[i] = -0.0F;
    TILEPIPE_NO_UNROLL
    for (int first = 0; first < slices.batches; first += kInFlight) {
      Vector<float, 2> terms[kInFlight * kPairs];
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight * kPairs; ++i) {
        const Coord at = origin + sums.coord(i % kPairs * 2);
        terms[i] = {{-0.0F, -0.0F}};
        if (first + i / kPairs < slices.batches && slices.contains(at.row, at.col))
          terms[i] = slices(at.row, at.col, first + i / kPairs).template load<2>();
      }
      TILEPIPE_UNROLL
      for (int i = 0; i < 2 * kInFlight * kPairs; ++i)
        sums[i % (2 * kPairs)] = isa::add_rn(sums[i % (2 * kPairs)], terms[i / 2][i % 2]);
    }
    return total;
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const int across = quotient(p.d.cols + kBlock.col - 1, kBlock.col);
    const int down = quotient(isa::block_index(), across);
    OutputPlace place(Coord{down * kBlock.row, (isa::block_index() - down * across) * kBlock.col +
                                                   isa::warp_index() * kCols});
    place.row_end = p.d.rows;
    place.col_end = p.d.cols;
    wait_for_previous_kernel();
    const auto out =
        apply_epilogue<E, Custom>(p.epilogue, outputs_of(sum(p, place.origin), place, 0));
    const GlobalMatrix<FloatOf<Output>> d{p.d};
    out.for_each([&](int chunk, int i) {
      const OutputPoint at = out.point(chunk, i);
      const auto pair = out.values.chunks[chunk].template pair<FloatOf<Output>>(i / 2);
      if (at.inside()) d(at.row, at.col).store(pair[i % 2]);
    });
  }
};

}  // namespace tilepipe::detail
