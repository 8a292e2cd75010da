// Quantises to e4m3 with one f32 scale for each 1 x 128 or 128 x 128 block:
// scale = max(largest magnitude, 1e-4) / 448, and value = e4m3(x / scale).
//
// Sixteen lanes read one row of a block, 8 elements each, and the values stay in registers between
// finding the scale and using it.
#pragma once

#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/epilogue/requantize.h>
#include <tilepipe/pipeline/load/block_scales.h>
#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/cvt.h>

namespace tilepipe {

struct QuantizeConfig {
  DType input = DType::kBf16;
  int block_rows = 1;  // 1 or 128.

  // Of the patch, 128 columns wide, that one block of threads covers.
  constexpr int patch_rows() const { return block_rows == 1 ? 64 : kScaleBlock; }
};

namespace detail {

template <class In = MatrixHandle, class Values = MatrixHandle, class Scales = MatrixHandle>
struct QuantizeParams {
  In x;
  Values values;
  Scales scales;
  int patches;  // Of each matrix.
};

}  // namespace detail

template <QuantizeConfig C> struct QuantizeFp8 {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / kWarpThreads;
  static constexpr int kWidth = 8;  // Elements of a row for each thread.
  static constexpr int kRowLanes = kScaleBlock / kWidth;
  static constexpr int kPassRows = kThreads / kRowLanes;
  static constexpr int kPasses = C.patch_rows() / kPassRows;
  using In = FloatOf<C.input>;
  using Piece = Vector<float, kWidth>;

  using Params =
      detail::QuantizeParams<GlobalMatrix<const In>, GlobalMatrix<e4m3>, GlobalMatrix<float>>;
  struct Smem {
    SMemArray<float, kWarps>::Storage warp_largest;
  };
  static constexpr BlockShape kShape{
      .threads = kThreads, .blocks_per_sm = 2, .overlaps_previous = true};

  TILEPIPE_DEVICE static Piece read(const Params& p, int row, int col, int batch) {
    constexpr int kVector = 16 / sizeof(In);
    Piece piece;
    TILEPIPE_UNROLL
    for (int first = 0; first < kWidth; first += kVector) {
      const auto raw = p.x.template load<kVector>(row, col + first, batch);
      TILEPIPE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        piece[first + i] = Fp8Scale::admit(isa::cvt<float>(raw[i]));
      }
    }
    return piece;
  }

  // Over `Lanes` neighbouring lanes. NaN takes no part.
  template <int Lanes> TILEPIPE_DEVICE static float largest_of(const Piece* pieces, int count) {
    float largest = Fp8Scale::kLeastMagnitude;
    TILEPIPE_UNROLL
    for (int i = 0; i < count * kWidth; ++i)
      largest = isa::max(largest, isa::abs(pieces[i / kWidth][i % kWidth]));
    return reduce_lanes<Lanes>(largest, Maximum{});
  }

  TILEPIPE_DEVICE static float largest_of_patch(const Piece* pieces, Smem& smem) {
    const auto warp_largest = smem.warp_largest.view();
    float largest = largest_of<kWarpThreads>(pieces, kPasses);
    if (isa::lane_index() == 0) warp_largest[isa::thread_index() / kWarpThreads].store(largest);
    isa::sync_block();
    TILEPIPE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp)
      largest = isa::max(largest, warp_largest[warp].load());
    return largest;
  }

  TILEPIPE_DEVICE static void write(const Params& p, const Piece& piece, Fp8Scale scale, int row,
                                    int col, int batch) {
    if (!p.values.contains(row, col)) return;
    Vector<Vector<e4m3, 2>, kWidth / 2> pairs;
    TILEPIPE_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
      pairs[i] = isa::cvt<e4m3>(scale.divide(piece[2 * i]), scale.divide(piece[2 * i + 1]));
    }
    p.values.store(bit_cast<Vector<e4m3, kWidth>>(pairs), row, col, batch);
    if (row % C.block_rows == 0 && col % kScaleBlock == 0) {
      p.scales(row / C.block_rows, col / kScaleBlock, batch).store(scale.value());
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    constexpr int kPatchRows = C.patch_rows();
    const int thread = isa::thread_index();
    const int batch = isa::block_index() / p.patches;
    const int patch = isa::block_index() % p.patches;
    const int row = patch / p.scales.cols * kPatchRows + thread / kRowLanes;
    const int col = patch % p.scales.cols * kScaleBlock + thread % kRowLanes * kWidth;
    wait_for_previous_kernel();

    Piece pieces[kPasses];
    TILEPIPE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      pieces[pass] = read(p, row + pass * kPassRows, col, batch);
    float largest = C.block_rows == 1 ? 0 : largest_of_patch(pieces, smem);
    TILEPIPE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if constexpr (C.block_rows == 1) largest = largest_of<kRowLanes>(&pieces[pass], 1);
      write(p, pieces[pass], Fp8Scale(largest), row + pass * kPassRows, col, batch);
    }
  }
};

}  // namespace tilepipe
