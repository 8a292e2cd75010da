// y = x * x. One thread loads tiles by TMA, and a thread for each column squares them.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct Square {
  using Tile = SMemTile<float, Layout::row_major(8, 128)>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Multiply = Role<"multiply", RoleShape{.threads = Tile::kCols}>;
  using Team = Roles<Multiply, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile>, 2>, Multiply>;

  struct Params {
    TmaSource<Tile> x;
    GlobalMatrix<float> y;
  };
  using Smem = Ring::Storage;
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int left = isa::block_index() * Tile::kCols;
    Ring ring(smem, "tiles");
    Team::wire(ring).run(
        [&](Load) {
          for (int top = 0; top < p.y.rows; top += Tile::kRows)
            ring.producer().acquire().load(p.x.at(top, left));
        },
        [&](Multiply role) {
          const int col = role.thread();
          for (int top = 0; top < p.y.rows; top += Tile::kRows) {
            const auto stage = ring.consumer().acquire();
            const auto [x] = stage.tiles();
            for (int row = 0; row < Tile::kRows && p.y.contains(top + row, left + col); ++row) {
              const float value = x(row, col).load();
              p.y(top + row, left + col).store(value * value);
            }
          }
        });
  }
};
