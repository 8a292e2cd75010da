// The sums of a matrix's columns over one tile of its rows, in f32.
//
// A warp reads 512 bytes of a row at once, and the block's warps take the tile's rows in turn. The
// order of a sum depends on the shape alone.
#pragma once

#include <tilepipe/ops/reduce/device/detail/fold.h>
#include <tilepipe/ops/reduce/device/tile_slots.h>
#include <tilepipe/pipeline/load/matrix_io.h>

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

  TILEPIPE_DEVICE static void add(Vector<float, kWidth>& sums, const Vector<T, kWidth>& values) {
    TILEPIPE_UNROLL
    for (int i = 0; i < kWidth; ++i) sums[i] = isa::add_rn(sums[i], converted<float>(values[i]));
  }

  TILEPIPE_DEVICE static Vector<float, kWidth> sum_rows(const Params& p, int row, int end,
                                                        int col) {
    Vector<float, kWidth> sums{};
    // A load that must mind the edges waits for the one before, so whole batches go without.
    const bool whole = p.x.template has_vectors<kWidth>() && col + kWidth <= p.x.cols;
    TILEPIPE_NO_UNROLL
    for (; whole && row + (kBatch - 1) * kWarps < end; row += kBatch * kWarps) {
      Vector<T, kWidth> batch[kBatch];
      TILEPIPE_UNROLL
      for (int i = 0; i < kBatch; ++i)
        batch[i] = p.x(row + i * kWarps, col).template load<kWidth>();
      TILEPIPE_UNROLL
      // NOLINTNEXTLINE(modernize-loop-convert): unrolled loops use indices.
      for (int i = 0; i < kBatch; ++i) add(sums, batch[i]);
    }
    TILEPIPE_NO_UNROLL
    for (; col < p.x.cols && row < end; row += kWarps)
      add(sums, p.x.template load<kWidth>(row, col));
    return sums;
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int thread = isa::thread_index();
    const int tile = isa::block_index() / p.strips;
    const int first_col = isa::block_index() % p.strips * kStrip;
    const auto warp_sums = smem.warp_sums.view();

    const int first_row = tile * p.tile_rows;
    const int end_row = first_row + min_of(p.tile_rows, p.x.rows - first_row);
    const Vector<float, kWidth> sums = sum_rows(p, first_row + thread / kWarpThreads, end_row,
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
