// A finished tile on its way out: its values in registers, and where in the output each belongs.
// The steps of steps.h change it, and an epilogue writes it.
//
//   auto out = outputs_of(mma.finish(), work.place(), consumer.warp());
//   epilogue.write(apply_steps(out, p.bias, Gelu{}));
#pragma once

#include <tilepipe/pipeline/registers/register_tile.h>

namespace tilepipe {

// Where a tile goes. Rows and columns are the output's, whichever way the MMA holds them.
struct OutputPlace {
  static constexpr int kNoEnd = 0x7fffffff;

  Coord origin;   // The tile's first row and column.
  int batch = 0;  // Of the output.
  int group = 0;  // The expert, whose bias and scales apply.
  // What is outside these bounds is padding, or another group's.
  int row_begin = 0;
  int row_end = kNoEnd;
  int col_end = kNoEnd;

  constexpr OutputPlace() = default;
  // With no bounds, and with the batch as its group.
  // NOLINTNEXTLINE(google-explicit-constructor): most outputs have no batch.
  constexpr OutputPlace(Coord first, int in_batch = 0)
      : origin(first), batch(in_batch), group(in_batch) {}

  // Whether a row of the output is within the bounds.
  constexpr bool has_row(int row) const { return row >= row_begin && row < row_end; }
};

// One element of the output. A tile may hang over its edges: touch no memory unless `inside()`.
struct OutputPoint {
  int row;
  int col;
  int batch;
  int group;
  bool row_inside;
  bool col_inside;

  constexpr bool inside() const { return row_inside && col_inside; }
};

// How a tile's registers map to the output.
enum class OutputForm : u8 {
  kPlain,
  kHalves,           // The tile's two halves are the same columns of the output's two halves.
  kTransposed,       // The tile's rows are the output's columns: the MMA's operands were swapped.
  kTransposedGated,  // The same after gating, which leaves a thread only its upper row.
};

// `TileT` is a `WarpgroupTile`.
template <class TileT, OutputForm Form = OutputForm::kPlain> struct Outputs {
  using Tile = TileT;
  using Chunk = typename Tile::Chunk;
  static constexpr OutputForm kForm = Form;
  static constexpr bool kTransposed = Form >= OutputForm::kTransposed;

  Tile values;
  OutputPlace place;
  int warp;  // In its role.

  // Whether this element of a chunk stands for a value of the output.
  static constexpr bool holds(int element) {
    return Form != OutputForm::kTransposedGated || AccumulatorMap::half_of(element) == 0;
  }

  // A run is a thread's elements along one row of the tile. These give an element's run, by its
  // first element, and its distance from there. The distance is a constant, so addresses and bounds
  // need one computation for each run.
  static constexpr int run_of(int element) {
    constexpr int kRun =
        Form == OutputForm::kHalves ? min_of(Tile::kCols / 4, Chunk::kElements) : Chunk::kElements;
    return element / kRun * kRun + AccumulatorMap::value_at(AccumulatorMap::half_of(element), 0);
  }
  static constexpr int distance_of(int element) {
    return AccumulatorMap::col_of(element - run_of(element));
  }

  // Where this thread's element of a chunk belongs in the output.
  TILEPIPE_DEVICE OutputPoint point(int chunk, int element) const {
    const Coord corner = Tile::origin(warp, chunk);
    const int run = run_of(element);
    const int distance = distance_of(element);
    Coord local = corner + Chunk::coord(run);
    if constexpr (Form == OutputForm::kTransposedGated) {
      const int row = Chunk::coord(0).row;
      local.row = (corner.row >> 1) + (row & 1) * 4 + (row >> 1);
    }
    if constexpr (kTransposed) {
      const auto [row, col] = place.origin + Coord{local.col, local.row};
      return {row + distance,
              col,
              place.batch,
              place.group,
              distance >= place.row_begin - row && distance < place.row_end - row,
              col < place.col_end};
    } else {
      constexpr int kHalves = Form == OutputForm::kHalves ? 1 : 0;
      const int side = kHalves * (corner.col + AccumulatorMap::col_of(run)) / (Tile::kCols / 2);
      const int width = place.col_end >> kHalves;
      const int row = place.origin.row + local.row;
      const int col = (place.origin.col >> kHalves) + local.col - side * (Tile::kCols / 2);
      return {row,
              col + side * width + distance,
              place.batch,
              place.group,
              place.has_row(row),
              distance < width - col};
    }
  }

  // Calls `visit(chunk, element)` for each value that this thread holds, in order.
  template <class F> TILEPIPE_DEVICE static void for_each(F visit) {
    TILEPIPE_UNROLL
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      TILEPIPE_UNROLL
      for (int element = 0; element < Chunk::kElements; ++element) {
        if (holds(element)) visit(chunk, element);
      }
    }
  }
};

// `warp` is this warp's index in its role.
template <OutputForm Form = OutputForm::kPlain, class Tile>
TILEPIPE_DEVICE Outputs<Tile, Form> outputs_of(const Tile& accumulator, OutputPlace place,
                                               int warp) {
  return {accumulator, place, warp};
}

}  // namespace tilepipe
