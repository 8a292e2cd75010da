// The sums of a matrix's columns over one tile of its rows, in f32. Not part of the public
// interface.
//
// A warp reads 512 bytes of a row at once, and the block's warps take the tile's rows in turn. The
// order of a sum depends on the shape alone.
#pragma once

#include <tilepipe/ops/reduce/device/fold.h>
#include <tilepipe/ops/reduce/device/tile_slots.h>
#include <tilepipe/pipeline/matrix_io.h>

namespace tilepipe::detail {

template <class Matrix = MatrixHandle> struct ColumnSumParams {
  Matrix x;
  TileSlots<float> sums;
  int tile_rows;
  int strips;  // Of columns, each as wide as a block reads.
};

inline constexpr int kColumnStripBytes = 16 * kWarpThreads;

template <class T> struct ColumnSum {
  static constexpr int kWarps = 8;
  static constexpr int kBatch = 4;  // Rows that a thread has in flight.
  static constexpr int kStrip = kColumnStripBytes / sizeof(T);
  static constexpr int kWidth = kStrip / kWarpThreads;

  using Params = ColumnSumParams<GlobalMatrix<const T>>;
  struct Smem {
    SMemArray<float, kWarps * kStrip>::Storage warp_sums;
  };
  static constexpr BlockShape kShape{.threads = kWarps * kWarpThreads, .blocks_per_sm = 4};

  // Rows past the matrix read as zeros. A tile is a whole number of batches.
  TILEPIPE_DEVICE static Vector<float, kWidth> sum_rows(const Params& p, int first_row, int col) {
    Vector<float, kWidth> sums{};
    TILEPIPE_NO_UNROLL
    for (int row = 0; row < min_of(p.tile_rows, p.x.rows - first_row); row += kBatch * kWarps) {
      Vector<T, kWidth> batch[kBatch];
      TILEPIPE_UNROLL
      for (int i = 0; i < kBatch; ++i)
        batch[i] = p.x.template load<kWidth>(first_row + row + i * kWarps, col);
      TILEPIPE_UNROLL
      for (int i = 0; i < kBatch * kWidth; ++i)
        sums[i % kWidth] =
            isa::add_rn(sums[i % kWidth], converted<float>(batch[i / kWidth][i % kWidth]));
    }
    return sums;
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int thread = isa::thread_index();
    const int tile = isa::block_index() / p.strips;
    const int first_col = isa::block_index() % p.strips * kStrip;
    const auto warp_sums = smem.warp_sums.view();

    const Vector<float, kWidth> sums = sum_rows(p, tile * p.tile_rows + thread / kWarpThreads,
                                                first_col + isa::lane_index() * kWidth);
    TILEPIPE_UNROLL
    for (int i = 0; i < kWidth; ++i) warp_sums[thread * kWidth + i].store(sums[i]);
    isa::sync_block();
    if (thread >= kStrip || first_col + thread >= p.x.cols) return;
    const auto of_warp = [&](i64 warp) {
      return warp_sums[static_cast<int>(warp) * kStrip + thread].load();
    };
    p.sums.put(first_col + thread, tile, fold<Combine::kAdd>(0.0F, kWarps, of_warp));
  }
};

}  // namespace tilepipe::detail
