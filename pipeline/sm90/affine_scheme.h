// What a kernel knows of weights that stand for (value - zero) * scale.
#pragma once

#include <tilepipe/layout/element_types.h>

namespace tilepipe {

// The types of the values and the scales, and how many weights share a scale.
struct AffineScheme {
  static constexpr int kStageCols = 128;

  DType element = DType::kI4;  // Or i8, e4m3 or e5m2.
  bool scaled = true;          // Otherwise the epilogue applies the scales.
  DType scale = DType::kBf16;
  int group = 128;      // The columns that share a scale. 0 is all.
  bool square = false;  // 128 rows share it too, and it is f32.
  bool zero_points = false;
  bool packed = false;  // INT4 in the order of `packed_nibble`.

  // Values to a byte.
  constexpr int packing() const { return element == DType::kI4 ? 2 : 1; }
  // Those of a stage's columns that share a scale.
  constexpr int cols_of_stage() const {
    return group == 0 ? kStageCols : min_of(group, kStageCols);
  }

  // Where a column lies among the nibbles of its row of a stage. Each of the row's four threads has
  // two words for each 64 columns, placed so that a warp's loads meet no bank twice. A word has
  // four pairs, the first of each in its lower half.
  static constexpr int packed_nibble(int col) {
    const int thread = col % 8 / 2;
    const int word = 4 * (col / 64) + 8 * (thread / 2) + 2 * (thread % 2) + col % 64 / 32;
    return 8 * word + col % 32 / 8 + col % 2 * 4;
  }

  friend constexpr bool operator==(AffineScheme, AffineScheme) = default;
};

}  // namespace tilepipe
