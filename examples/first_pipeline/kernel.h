// A first pipeline: y = x + b. One thread loads tiles by TMA, and 128 threads add them.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct Add {
  using Tile = SMemTile<float, Layout::row_major(8, 128)>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Sum = Role<"sum", RoleShape{.threads = 128}>;
  using Team = Roles<Sum, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile, Tile>, 3>, Sum>;

  struct Params {
    TmaSource<Tile> x, b;
    GlobalMatrix<float> y;
  };
  using Smem = Ring::Storage;
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int left = isa::block_index() * Tile::kCols;
    Ring ring(smem, "tiles");
    Team::wire(ring).run(
        [&](Load) {
          for (int top = 0; top < p.y.rows; top += Tile::kRows) {
            ring.producer().acquire().load(p.x.at(top, left), p.b.at(top, left));
          }
        },
        [&](Sum role) {
          const int col = role.thread();
          for (int top = 0; top < p.y.rows; top += Tile::kRows) {
            const auto stage = ring.consumer().acquire();  // Released when its scope ends.
            const auto [x, b] = stage.tiles();
            for (int row = 0; row < Tile::kRows && p.y.contains(top + row, left + col); ++row) {
              p.y(top + row, left + col).store(x(row, col).load() + b(row, col).load());
            }
          }
        });
  }
};
