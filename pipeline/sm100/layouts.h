// Where SM100's tensor cores keep sums and scales.
//
//   constexpr Layout kSums = tmem_accumulator_layout(128, 256);
//   isa::TmemAddress element = base + kSums(row, col);
#pragma once

#include <tilepipe/layout/microscaled.h>
#include <tilepipe/runtime/isa/operands.h>

namespace tilepipe {

// From (row, column) of one block's share of an m x n MMA to an offset in tensor memory. Two blocks
// that share an MMA (`cta_group` 2) each hold half of its rows.
constexpr Layout tmem_accumulator_layout(int m, int n, int cta_group = 1) {
  constexpr i64 kLane = kTmemLaneStride;
  if (m == kTmemLanes * cta_group)
    return Layout::tuple(Layout::leaf(kTmemLanes, kLane), Layout::leaf(n, 1));
  if (m != 64 * cta_group)
    return Layout::failure(LayoutError::kBadArgument, "A block holds 64 or 128 rows of an MMA.");
  if (cta_group == 1) {
    return Layout::tuple(Layout::tuple(Layout::leaf(16, kLane), Layout::leaf(4, 32 * kLane)),
                         Layout::leaf(n, 1));
  }
  return Layout::tuple(Layout::leaf(64, kLane),
                       Layout::tuple(Layout::leaf(n / 2, 1), Layout::leaf(2, 64 * kLane)));
}

// Scales in shared memory with the atoms of one step along K together, as an MMA of more than 128
// columns reads them. For 128 rows it is `scale_factor_layout`.
constexpr Layout stacked_scale_layout(int rows, int scales) {
  const Layout atoms = scale_factor_layout(rows, scales);
  if (rows == kScaleAtomRows) return atoms;
  return Layout::tuple(
      Layout::tuple(Layout::leaf(32, 16), Layout::leaf(4, 4),
                    Layout::leaf(rows / kScaleAtomRows, kScaleAtomBytes)),
      Layout::tuple(Layout::leaf(4, 1), Layout::leaf(scales / kScaleAtomCols, i64{4} * rows)));
}

// From (row, scale) to 4 times an offset in tensor memory, plus a byte of that word. The other
// three quarters of the lanes repeat the first.
constexpr Layout tmem_scale_layout(int rows, int scales) {
  return Layout::tuple(
      Layout::tuple(Layout::leaf(32, i64{4} * kTmemLaneStride), Layout::leaf(rows / 32, 4)),
      Layout::tuple(Layout::leaf(4, 1), Layout::leaf(scales / kScaleAtomCols, rows / 8)));
}

}  // namespace tilepipe
