// The shared-memory layouts that tensor cores read.
//
//   constexpr Layout kATile = k_major<bf16>(128, 64);  // 128 rows, 128-byte swizzle
#pragma once

#include <tilepipe/layout/algebra.h>
#include <tilepipe/layout/layout.h>
#include <tilepipe/layout/swizzle.h>

namespace tilepipe {

// A `rows` x `cols` operand whose columns (K) are adjacent. It is stored as panels that are
// `swizzle_bytes` wide (32, 64 or 128, or 16 for no swizzle), one after another.
constexpr Layout k_major(int element_bytes, int rows, int cols, int swizzle_bytes) {
  if (swizzle_bytes != Swizzle::of_bytes(swizzle_bytes).span_bytes() || swizzle_bytes > 128) {
    return Layout::failure(LayoutError::kBadArgument, "A swizzle is 16, 32, 64 or 128 bytes.");
  }
  const i64 panel = swizzle_bytes / element_bytes;
  if (rows % 8 != 0 || cols % panel != 0) {
    return Layout::failure(LayoutError::kBadArgument,
                           "A K-major tile has a multiple of 8 rows, each whole swizzle spans.");
  }
  const Layout down = Layout::tuple(Layout::leaf(8, panel), Layout::leaf(rows / 8, 8 * panel));
  const Layout along =
      Layout::tuple(Layout::leaf(panel, 1), Layout::leaf(cols / panel, rows * panel));
  return Layout::tuple(down, along).swizzled(Swizzle::of_bytes(swizzle_bytes));
}

template <class T> constexpr Layout k_major(int rows, int cols, int swizzle_bytes = 128) {
  return k_major(sizeof(T), rows, cols, swizzle_bytes);
}

// Row-major panels of `panel_cols` columns, one after another, with no swizzle. TMA moves at most
// 256 columns at once, so a wider tile of several rows is stored like this.
constexpr Layout panel_major(int rows, int cols, int panel_cols) {
  if (panel_cols < 1 || cols % panel_cols != 0) {
    return Layout::failure(LayoutError::kBadArgument, "The panels must divide the columns.");
  }
  return Layout::tuple(Layout::leaf(rows, panel_cols),
                       Layout::tuple(Layout::leaf(panel_cols, 1),
                                     Layout::leaf(cols / panel_cols, i64{rows} * panel_cols)));
}

// One-byte scale factors as block-scaled tensor cores read them: 512-byte atoms of 128 rows by 4
// scales, the atoms along K first.
constexpr Layout scale_factor_layout(int rows, int scales) {
  if (rows % 128 != 0 || scales % 4 != 0) {
    return Layout::failure(LayoutError::kBadArgument,
                           "Scale factors come in whole atoms of 128 rows by 4 scales.");
  }
  return Layout::tuple(Layout::tuple(Layout::leaf(32, 16), Layout::leaf(4, 4),
                                     Layout::leaf(rows / 128, i64{128} * scales)),
                       Layout::tuple(Layout::leaf(4, 1), Layout::leaf(scales / 4, 512)));
}

}  // namespace tilepipe
