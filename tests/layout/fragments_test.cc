// The kernels' shifts and masks, against the layouts that they stand for.
#include <tilepipe/layout/fragments.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

int index_of(Coord at) { return at.row + 16 * at.col; }

TEST_CASE("the accumulator's map is its layout") {
  constexpr Layout kAccumulator = accumulator_layout(64);
  // As the PTX manual draws it: lane 5 is the second of row 1, and its value 3 is 8 rows down.
  CHECK_EQ(kAccumulator(5, 3), index_of({9, 3}));
  for (int value = 0; value < 32; ++value) {
    using Map = AccumulatorMap;
    CHECK_EQ(Map::value_at(Map::half_of(value), Map::group_of(value), Map::side_of(value)), value);
    CHECK_EQ(Map::col_of(value), Map::coord(0, value).col);
    for (int lane = 0; lane < 32; ++lane)
      CHECK_EQ(index_of(Map::coord(lane, value)), kAccumulator(lane, value));
  }
}

TEST_CASE("an 8-bit operand's map is its layout") {
  constexpr Layout kOperand = byte_operand_layout(64);
  // As the PTX manual draws m16n8k32: lane 5's a13 is in its lower row and the second 16 columns.
  CHECK_EQ(kOperand(5, 13), index_of({9, 21}));
  for (int value = 0; value < 32; ++value) {
    for (int lane = 0; lane < 32; ++lane)
      CHECK_EQ(index_of(byte_operand_coord(lane, value)), kOperand(lane, value));
  }
}

TEST_CASE("a matrix move starts where its layout does") {
  for (int lane = 0; lane < 32; ++lane) {
    CHECK_EQ(index_of(matrix_move_start<false>(lane)), matrix_move_layout(false)(lane, 0));
    CHECK_EQ(index_of(matrix_move_start<true>(lane)), matrix_move_layout(true)(lane, 0));
  }
}

}  // namespace
}  // namespace tilepipe::testing
