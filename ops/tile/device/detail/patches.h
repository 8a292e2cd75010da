// How a block shares out a product of two shared tiles.
//
// The result is cut into patches, which threads or warps take in rounds. Each way of cutting is
// also a spread: a thread's values are those of its patches, in runs of `kRun` along a row.
#pragma once

#include <tilepipe/ops/tile/device/tiles.h>
#include <tilepipe/runtime/isa/matrix.h>
#include <tilepipe/runtime/isa/mma.h>

namespace tilepipe::detail {

// Rows x Cols elements from a corner that is a multiple of both, along the way that is contiguous.
template <int Rows, int Cols, class To, class Tile>
TILEPIPE_DEVICE Vector<To, Rows * Cols> load_block(Tile tile, Coord corner, Site site) {
  Vector<To, Rows * Cols> block;
  if constexpr (kColumnRun<Tile> > kRun<Tile>) {
    const auto other =
        load_block<Cols, Rows, To>(tile.transposed(), {corner.col, corner.row}, site);
    TILEPIPE_UNROLL
    for (int i = 0; i < Rows * Cols; ++i) block[i] = other[i % Cols * Rows + i / Cols];
  } else {
    TILEPIPE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const auto run = load_run<Cols>(tile, corner.row + row, corner.col, site);
      TILEPIPE_UNROLL
      for (int col = 0; col < Cols; ++col) block[row * Cols + col] = cast_to<To>(run[col]);
    }
  }
  return block;
}

// Each thread takes patches of up to 4 x 4, and sums in order along K.
template <int Rows, int Cols, int Threads> struct ThreadPatches {
  static constexpr int kShare = Rows * Cols / Threads;
  static constexpr int kRun = gcd(Cols, kShare >= 8 ? 4 : kShare >= 2 ? 2 : 1);
  static constexpr int kHeight = gcd(Rows, kShare >= 4 * kRun ? 4 : kShare >= 2 * kRun ? 2 : 1);
  using Grid = Cyclic<Rows / kHeight, Cols / kRun, Threads>;

  static constexpr int kRows = Rows;
  static constexpr int kCols = Cols;
  static constexpr int kThreads = Threads;
  static constexpr int kRounds = Grid::kCount;
  static constexpr int kValues = kHeight * kRun;
  static constexpr int kCount = kRounds * kValues;
  static constexpr bool kRegular = false;
  static constexpr bool kFull = Grid::kFull;

  static constexpr Coord corner(int thread, int round) {
    const Coord patch = Grid::coord(thread, round);
    return {patch.row * kHeight, patch.col * kRun};
  }
  static constexpr Coord within(int /*thread*/, int value) { return {value / kRun, value % kRun}; }
  static constexpr Coord coord(int thread, int i) {
    return corner(thread, i / kValues) + within(thread, i % kValues);
  }

  template <class Sum, class A, class B>
  TILEPIPE_DEVICE static Vector<Sum, kValues> multiply(A a, B b, Coord at, Site site) {
    using T = Wide<Sum>;
    constexpr int kStep = gcd(A::kCols, 16 / sizeof(T));
    Vector<Sum, kValues> sums{};
    for (int k = 0; k < A::kCols; k += kStep) {
      const auto left = load_block<kHeight, kStep, T>(a, {at.row, k}, site);
      const auto right = load_block<kStep, kRun, T>(b, {k, at.col}, site);
      TILEPIPE_UNROLL
      for (int j = 0; j < kStep; ++j) {
        TILEPIPE_UNROLL
        for (int i = 0; i < kValues; ++i) {
          sums[i] = cast_to<Sum>(isa::fma_rn(left[i / kRun * kStep + j], right[j * kRun + i % kRun],
                                             cast_to<T>(sums[i])));
        }
      }
    }
    return sums;
  }
};

// 16 rows by 32 bytes as `mma` takes its A, with zeros past the tile's edges.
template <class Tile> TILEPIPE_DEVICE Vector<u32, 4> load_fragment(Tile tile, Coord at, Site site) {
  using T = ValueOf<Tile>;
  constexpr int kHalf = 16 / sizeof(T);
  constexpr bool kWhole = Tile::kRows % 16 == 0 && Tile::kCols % (2 * kHalf) == 0;
  const int lane = isa::lane_index();
  if constexpr (kWhole && kRun<Tile> == kHalf) {
    return isa::ldmatrix<4>(tile(at.row + lane % 16, at.col + lane / 16 * kHalf, site), site);
  } else if constexpr (kWhole && sizeof(T) == 2 && kColumnRun<Tile> == kHalf) {
    return isa::ldmatrix<4, true>(
        tile(at.row + lane / 8 % 2 * 8, at.col + lane / 16 * 8 + lane % 8, site), site);
  } else {
    constexpr int kPacked = 4 / sizeof(T);
    Vector<T, 4 * kPacked> elements{};
    TILEPIPE_UNROLL
    for (int i = 0; i < 4 * kPacked; ++i) {
      const int row = at.row + lane / 4 + i / kPacked % 2 * 8;
      const int col = at.col + i / kPacked / 2 * kHalf + lane % 4 * kPacked + i % kPacked;
      if (row < Tile::kRows && col < Tile::kCols) elements[i] = tile(row, col, site).load(site);
    }
    return bit_cast<Vector<u32, 4>>(elements);
  }
}

// Each whole warp takes patches of 16 or 32 each way, on the tensor cores.
template <int Rows, int Cols, int Threads> struct WarpPatches {
  static constexpr int kWarps = Threads / kWarpThreads;
  static constexpr int kShare = Rows * Cols / (256 * kWarps);
  // In squares of 16. A block of many threads has too few registers for the largest patch.
  static constexpr int kAcross = Cols % 32 == 0 && kShare >= 2 ? 2 : 1;
  static constexpr int kDown = Rows % 32 == 0 && kShare >= 2 * kAcross && Threads <= 512 ? 2 : 1;
  using Grid = Cyclic<ceil_div(Rows, 16 * kDown), ceil_div(Cols, 16 * kAcross), kWarps>;

  static constexpr int kRows = Rows;
  static constexpr int kCols = Cols;
  static constexpr int kThreads = Threads;
  static constexpr int kRun = gcd(Cols, 2);
  static constexpr int kRounds = Grid::kCount;
  static constexpr int kValues = 8 * kDown * kAcross;
  static constexpr int kCount = kRounds * kValues;
  static constexpr bool kRegular = false;
  static constexpr bool kFull =
      Grid::kFull && Rows % 16 == 0 && Cols % 16 == 0 && Threads % kWarpThreads == 0;

  static constexpr Coord corner(int thread, int round) {
    if (thread >= kWarps * kWarpThreads) return {Rows, 0};
    const Coord patch = Grid::coord(thread / kWarpThreads, round);
    return {patch.row * 16 * kDown, patch.col * 16 * kAcross};
  }
  static constexpr Coord within(int thread, int value) {
    const int lane = thread % kWarpThreads;
    const int piece = value / 4;  // Of 16 x 8, in row-major order.
    return {piece / (2 * kAcross) * 16 + value / 2 % 2 * 8 + lane / 4,
            piece % (2 * kAcross) * 8 + lane % 4 * 2 + value % 2};
  }
  static constexpr Coord coord(int thread, int i) {
    return corner(thread, i / kValues) + within(thread, i % kValues);
  }

  template <class Sum, class A, class B>
  TILEPIPE_DEVICE static Vector<Sum, kValues> multiply(A a, B b, Coord at, Site site) {
    constexpr DType kIn = kDTypeOf<typename A::Element>;
    constexpr isa::MmaOp kOp{.d = kDTypeOf<Sum>, .a = kIn, .b = kIn, .k = 32 / size_of(kIn)};
    Vector<Vector<Sum, 4>, kValues / 4> sums{};
    for (int k = 0; k < A::kCols; k += kOp.k) {
      Vector<u32, 4> left[kDown];
      TILEPIPE_UNROLL
      for (int i = 0; i < kDown; ++i) left[i] = load_fragment(a, {at.row + 16 * i, k}, site);
      TILEPIPE_UNROLL
      for (int j = 0; j < kAcross; ++j) {
        const Vector<u32, 4> right = load_fragment(b.transposed(), {at.col + 16 * j, k}, site);
        TILEPIPE_UNROLL
        for (int i = 0; i < 2 * kDown; ++i) {
          Vector<Sum, 4>& piece = sums[(i / 2 * kAcross + j) * 2 + i % 2];
          piece = isa::mma<kOp>(left[i / 2], {{right[i % 2], right[i % 2 + 2]}}, piece, 0, site);
        }
      }
    }
    return bit_cast<Vector<Sum, kValues>>(sums);
  }
};

}  // namespace tilepipe::detail
