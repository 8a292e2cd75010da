// The step that joins two columns into one, as the first layer of a gated MLP does.
//
//   epilogue.write(apply_steps(outputs, p.bias, Gated<Glu<Silu>>{}));  // N / 2 columns
//
// Even columns are the gates and odd ones their values. With `OutputForm::kHalves` (and B loaded by
// a `HalvesSource`) the gates are the first half of the columns.
#pragma once

#include <tilepipe/pipeline/epilogue/outputs.h>

namespace tilepipe {

// `Function` is callable as `float(float gate, float up)`.
template <class Function> struct Gated {
  Function function = {};

  // Gives `Outputs` with half of the output's columns, and their place in that narrower output.
  template <class Tile, OutputForm Form>
  TILEPIPE_DEVICE auto apply(const Outputs<Tile, Form>& in) const {
    static_assert(Form != OutputForm::kTransposedGated, "A transposed tile is gated only once.");
    OutputPlace place = in.place;
    place.origin.col >>= 1;
    place.col_end >>= 1;
    if constexpr (Form == OutputForm::kTransposed) {
      Outputs<Tile, OutputForm::kTransposedGated> out{{}, place, in.warp};
      out.for_each([&](int chunk, int i) {
        out.values.chunks[chunk][i] = join_rows(in.values.chunks[chunk], i);
      });
      return out;
    } else {
      constexpr int kCols = Tile::kCols / 2;
      Outputs<WarpgroupTile<float, Tile::kRows, kCols>> out{{}, place, in.warp};
      out.for_each([&](int block, int i) {
        auto& joined = out.values.chunks[block];
        if constexpr (Form == OutputForm::kHalves) {
          joined[i] = function(in.values.at(block, i), in.values.at(block, i + kCols / 2));
        } else if (Map::side_of(i) == 0) {
          const Vector<float, 2> pair =
              join_columns(in.values, block, Map::half_of(i), 2 * Map::group_of(i));
          joined[i] = pair[0];
          joined[i + 1] = pair[1];
        }
      });
      return out;
    }
  }

 private:
  using Map = AccumulatorMap;

  // A gate and its value are in lanes 4 apart. The first lane joins the upper rows of both, and the
  // second the lower ones.
  template <class Chunk> TILEPIPE_DEVICE float join_rows(const Chunk& chunk, int i) const {
    const bool second = (isa::lane_index() & 4) != 0;
    // Read before the choice: a choice between their addresses would put the tile in local memory.
    const float upper = chunk[i];
    const float lower = chunk[i + Map::value_at(1, 0)];
    const float other = isa::shfl_xor(second ? upper : lower, 4);
    return function(second ? other : upper, second ? lower : other);
  }

  // Of 16 columns, lane t of a quad joins numbers t and 4 + t of the 8 results, but a register tile
  // has it hold 2t and 2t + 1.
  template <class Tile>
  TILEPIPE_DEVICE Vector<float, 2> join_columns(const Tile& tile, int block, int half,
                                                int group) const {
    const auto join = [&](int in_group) {
      const int gate = Map::value_at(half, in_group);
      return function(tile.at(block, gate), tile.at(block, gate + 1));
    };
    const float left = join(group);
    const float right = join(group + 1);
    const int lane = isa::lane_index();
    const bool odd = (lane & 1) != 0;
    const bool far = (lane & 2) != 0;
    const int source = (lane & ~3) + (lane & 1) * 2 + (far ? 1 : 0);
    const float first = isa::shfl(odd ? right : left, source);
    const float second = isa::shfl(odd ? left : right, source ^ 1);
    return {{far ? second : first, far ? first : second}};
  }
};

}  // namespace tilepipe
