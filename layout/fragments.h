// Which element of a tile each lane holds in its registers, as (lane, value) layouts. They give the
// element's index in a column-major tile of 16 rows.
//
//   constexpr Layout kAccumulator = accumulator_layout(64);
//   static_assert(kAccumulator(5, 3) == 9 + 16 * 3);  // Lane 5's value 3 is at row 9, column 3.
//   Coord at = AccumulatorMap::coord(lane, value);    // The same map in a kernel
#pragma once

#include <tilepipe/layout/layout.h>

namespace tilepipe {

// A warp's 16 x `cols` of an accumulator, for wgmma, mma.sync and tensor-memory loads alike. A
// 16-bit A operand in registers has the same layout.
constexpr Layout accumulator_layout(int cols) {
  return Layout::tuple(
      Layout::tuple(Layout::leaf(4, 32), Layout::leaf(8, 1)),
      Layout::tuple(Layout::leaf(2, 16), Layout::leaf(2, 8), Layout::leaf(cols / 8, 128)));
}

// A warp's 16 x `cols` of an 8-bit A operand. A register holds four neighbours.
constexpr Layout byte_operand_layout(int cols) {
  return Layout::tuple(
      Layout::tuple(Layout::leaf(4, 64), Layout::leaf(8, 1)),
      Layout::tuple(Layout::leaf(4, 16), Layout::leaf(2, 8), Layout::leaf(cols / 16, 256)));
}

// The 8 elements whose address a lane gives to an ldmatrix or stmatrix of four matrices, which
// moves 16 x 16 of an accumulator. With `transposed`, memory holds the accumulator's transpose.
constexpr Layout matrix_move_layout(bool transposed) {
  const Layout lanes =
      transposed ? Layout::tuple(Layout::leaf(8, 1), Layout::leaf(2, 128), Layout::leaf(2, 8))
                 : Layout::tuple(Layout::leaf(16, 1), Layout::leaf(2, 128));
  return Layout::tuple(lanes, Layout::leaf(8, 16));
}

// `accumulator_layout` as the shifts and masks that compile best. A lane holds two rows that are 8
// apart, and of each row two neighbours in every group of 8 columns.
struct AccumulatorMap {
  static constexpr int kLanesPerRow = 4;
  static constexpr int kValuesPerGroup = 4;

  // 0 in the lane's upper row, and 1 in its lower one.
  static constexpr int half_of(int value) { return value / 2 % 2; }
  static constexpr int group_of(int value) { return value / kValuesPerGroup; }
  // 0 for the left of two neighbours, and 1 for the right.
  static constexpr int side_of(int value) { return value % 2; }
  // The distance from the lane's first column.
  static constexpr int col_of(int value) { return group_of(value) * 8 + side_of(value); }

  static constexpr int value_at(int half, int group, int side = 0) {
    return group * kValuesPerGroup + half * 2 + side;
  }
  // A 16-bit tile has two neighbours in each register. This is the first such pair from `col`.
  static constexpr int pair_at(int col) { return col / 4; }

  static constexpr Coord coord(int lane, int value) {
    return {(lane >> 2) + half_of(value) * 8,
            group_of(value) * 8 + (lane & 3) * 2 + side_of(value)};
  }
};

// `byte_operand_layout` in the same form.
constexpr Coord byte_operand_coord(int lane, int value) {
  return {(lane >> 2) + value / 4 % 2 * 8, value / 8 * 16 + (lane & 3) * 4 + value % 4};
}

// The first element of `matrix_move_layout`, in the same form.
template <bool Transposed> constexpr Coord matrix_move_start(int lane) {
  return Transposed ? Coord{(lane >> 4) * 8 + (lane & 7), lane & 8}
                    : Coord{lane & 15, (lane >> 4) * 8};
}

}  // namespace tilepipe
