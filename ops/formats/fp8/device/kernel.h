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
#include <tilepipe/pipeline/schedule/scheduler.h>
#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/cvt.h>

namespace tilepipe {

// The input's type and the kind of scales. A kernel is compiled for each such value.
struct QuantizeConfig {
  DType input = DType::kBf16;
  int block_rows = 1;          // 1 or 128.
  bool powers_of_two = false;  // Each scale is rounded up to a power of two.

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

// The built-in quantiser's kernel. Launch a block for each patch of each matrix.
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

  // The elements that one access moves.
  static constexpr int kVector = 16 / sizeof(In);

  // With `Wide`, the piece's columns are all there and aligned, so nothing branches between a
  // thread's loads, and all are in flight at once. A row past the edge then repeats the last one,
  // which changes no scale.
  template <bool Wide>
  TILEPIPE_DEVICE static Piece read(const Params& p, int row, int col, int batch) {
    Piece piece;
    TILEPIPE_UNROLL
    for (int first = 0; first < kWidth; first += kVector) {
      const auto raw =
          Wide ? (p.x(min_of(row, p.x.rows - 1), 0, batch) + (col + first)).template load<kVector>()
               : p.x.template load<kVector>(row, col + first, batch);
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

  template <bool Wide>
  TILEPIPE_DEVICE static void write(const Params& p, const Piece& piece, Fp8Scale scale, int row,
                                    int col, int batch) {
    if (Wide ? row >= p.values.rows : !p.values.contains(row, col)) return;
    Vector<Vector<e4m3, 2>, kWidth / 2> pairs;
    TILEPIPE_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
      pairs[i] = isa::cvt<e4m3>(scale.divide(piece[2 * i]), scale.divide(piece[2 * i + 1]));
    }
    const auto codes = bit_cast<Vector<e4m3, kWidth>>(pairs);
    if constexpr (Wide) {
      (p.values(row, 0, batch) + col).store(codes);
    } else {
      p.values.store(codes, row, col, batch);
    }
  }

  template <bool Wide>
  TILEPIPE_DEVICE static void quantize(const Params& p, Smem& smem, int row, int col, int batch) {
    Piece pieces[kPasses];
    TILEPIPE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      pieces[pass] = read<Wide>(p, row + pass * kPassRows, col, batch);

    // A row's lanes share its passes' scales out, so that each lane divides for only one.
    constexpr bool kEachRow = C.block_rows == 1;
    const int lane = isa::lane_index();
    const int own_pass = kEachRow ? lane & (kRowLanes - 1) : 0;
    float largest = kEachRow ? Fp8Scale::kLeastMagnitude : largest_of_patch(pieces, smem);
    TILEPIPE_UNROLL
    for (int pass = 0; kEachRow && pass < kPasses; ++pass) {
      const float of_row = largest_of<kRowLanes>(&pieces[pass], 1);
      largest = pass == own_pass ? of_row : largest;
    }
    const Fp8Scale scale(largest, C.powers_of_two);
    const int own_row = row + own_pass * kPassRows;
    if (kEachRow ? own_pass < kPasses && own_row < p.x.rows : isa::thread_index() == 0) {
      p.scales(detail::quotient(own_row, C.block_rows), detail::quotient(col, kScaleBlock), batch)
          .store(scale.value());
    }
    TILEPIPE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      write<Wide>(p, pieces[pass], kEachRow ? scale.of_lane(lane - own_pass + pass) : scale,
                  row + pass * kPassRows, col, batch);
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    constexpr int kPatchRows = C.patch_rows();
    const int thread = isa::thread_index();
    const int batch = detail::quotient(isa::block_index(), p.patches);
    const int patch = isa::block_index() - batch * p.patches;
    const int down = detail::quotient(patch, p.scales.cols);
    const int first_col = (patch - down * p.scales.cols) * kScaleBlock;
    const int row = down * kPatchRows + detail::quotient(thread, kRowLanes);
    const int col = first_col + (thread & (kRowLanes - 1)) * kWidth;
    wait_for_previous_kernel();

    if (first_col + kScaleBlock <= p.x.cols && p.x.template has_vectors<kVector>() &&
        p.values.template has_vectors<kWidth>()) {
      quantize<true>(p, smem, row, col, batch);
    } else {
      quantize<false>(p, smem, row, col, batch);
    }
  }
};

}  // namespace tilepipe
