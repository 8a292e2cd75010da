// Pictures of layouts, as text and as SVG.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/layout/layout.h>

namespace tilepipe::cli {

struct Drawing {
  struct Cell {
    std::string label;
    int colour = -1;  // Cells of one number get one colour; below 0 is none.
  };

  std::string title;
  int rows = 0;
  int cols = 0;
  std::vector<Cell> cells;  // Row-major.

  // Each coordinate's offset, after the layout's swizzle. The first mode goes down.
  static absl::StatusOr<Drawing> of_offsets(const Layout& layout);
  // Who holds each element of a tile. `owners` maps (thread, value) to row + rows * column.
  static absl::StatusOr<Drawing> of_threads(const Layout& owners, int rows, int cols);

  std::string text() const;
  std::string svg() const;
};

}  // namespace tilepipe::cli
