// FP8 with f32 block scales on Blackwell: each 128 of K is summed by the tensor cores, and then
// added to the total in f32, times its two scales. The bits do not depend on which operand is
// first.
//
//   Promotion<SfaTile, SfbTile, Coord{128, 256}, Coord{16, 256}> promotion;
//   promotion.load(sfa, sfb, corner, k);  stage.release();
//   promotion.add(total, 0, 0, partial);
//
// The scales' tiles are those of load/block_scales.h, for 128 of K.
#pragma once

#include <tilepipe/pipeline/load/block_scales.h>
#include <tilepipe/pipeline/registers/register_tile.h>
#include <tilepipe/runtime/isa/arithmetic.h>

namespace tilepipe {
namespace detail {

// Whether a tile has a scale for each 128 x 128, rather than for each row.
template <class Tile> inline constexpr bool kSquareScales = Tile::kCols == kScaleWindow;

// That of a row, in an operand's tile of `Rows` whose stage starts at column `k`.
template <int Rows, class Tile>
TILEPIPE_DEVICE float block_scale(Tile scales, int row, [[maybe_unused]] int k, Site site) {
  if constexpr (kSquareScales<Tile>) {
    static_assert(kScaleBlock % Rows == 0 || Rows % kScaleBlock == 0,
                  "The tile cuts through blocks of scales: give it a power of two of rows.");
    const int block = Tile::kRows == 1 ? 0 : row >> floor_log2(Rows / Tile::kRows);
    return scales(block, scale_index(k) & (kScaleWindow - 1), site).load(site);
  } else {
    return scales(0, row, site).load(site);
  }
}

// Anything but 0 or a positive, normal power of two becomes NaN, so that it cannot pass unnoticed.
// The 0 that is loaded past the end of K becomes 2^-127.
constexpr u32 as_ue8m0(float scale) {
  return (bit_cast<u32>(scale) & 0x807fffff) == 0 ? bit_cast<u32>(scale) >> 23 : 255;
}

}  // namespace detail

// One stage's scales for a warp that has `Own` rows and columns of a block's `Whole`.
template <class Sfa, class Sfb, Coord Whole, Coord Own> class Promotion {
  using Map = AccumulatorMap;
  using Place = RegisterTile<float, 8>;
  static constexpr bool kByRow = !detail::kSquareScales<Sfa>;
  static constexpr bool kByCol = !detail::kSquareScales<Sfb>;
  // The warp's columns that a thread has one scale for.
  static constexpr int kRun = kByCol ? 8 : min_of(Whole.col / Sfb::kRows, Own.col);

 public:
  // For the warp whose part starts at `corner`, in the stage that starts at column `k`.
  template <class A, class B>
  TILEPIPE_DEVICE void load(A sfa, B sfb, Coord corner, int k, Site site = Site::here()) {
    const Coord first = corner + Place::coord(0);
    TILEPIPE_UNROLL
    for (int i = 0; i < Own.row / 8; ++i) {
      rows_[i] = kByRow || i % 2 == 0 ? detail::block_scale<Whole.row>(
                                            sfa, (kByRow ? first : corner).row + 8 * i, k, site)
                                      : rows_[i - 1];
    }
    TILEPIPE_UNROLL
    for (int i = 0; i < Own.col / kRun; ++i) {
      if constexpr (kByCol) {
        cols_[i] = sfb(0, first.col + 8 * i, site).template load<2>(site);
      } else {
        cols_[i][0] = detail::block_scale<Whole.col>(sfb, corner.col + i * kRun, k, site);
      }
    }
  }

  // `total` is the warp's rows from `16 * chunk`, and `partial` is its columns from `first_col`.
  template <int Total, int Cols>
  TILEPIPE_DEVICE void add(RegisterTile<float, Total>& total, int chunk, int first_col,
                           const RegisterTile<float, Cols>& partial,
                           Site site = Site::here()) const {
    TILEPIPE_UNROLL
    for (int i = 0; i < Cols / 2; ++i) {
      const int at = first_col / 2 + i;
      const float factor =
          isa::mul_rn(rows_[2 * chunk + Map::half_of(at)],
                      cols_[8 * Map::group_of(at) / kRun][kByCol ? Map::side_of(at) : 0]);
      total[{at, site}] = isa::fma_rn(factor, partial.get(i), total[{at, site}]);
    }
  }

 private:
  float rows_[Own.row / 8] = {};
  Vector<float, 2> cols_[Own.col / kRun] = {};
};

}  // namespace tilepipe
