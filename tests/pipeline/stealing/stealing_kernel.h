// Adds a matrix to another by stolen tiles, and notes which block did what.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/schedule/scheduler.h>
#include <tilepipe/pipeline/schedule/work_stealing.h>
#include <tilepipe/runtime/isa/isa.h>

namespace tilepipe::testing {

template <int Blocks> struct StolenTiles {
  static constexpr ClusterShape kCluster{.m = Blocks};
  using Tile = SMemTile<i32, Layout::row_major(2, 32)>;
  using Load = Role<"load", RoleShape{1}>;
  using Sum = Role<"sum", RoleShape{Tile::kSize}>;
  using Team = ClusterRoles<kCluster, Sum, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile>, 2>, Sum>;
  using Stealing = WorkStealing<Team, Load, Sum>;
  using Tiles = PersistentTiles<Tile::kRows, Tile::kCols, kCluster>;

  struct Params {
    TmaSource<Tile> x;
    GlobalMatrix<i32> y;
    GlobalMatrix<i32> doers;    // The block that did each tile.
    GlobalMatrix<i32> started;  // 1 for each block that ran.
    TileSchedule schedule;
  };
  struct Smem {
    typename Ring::Storage ring;
    typename Stealing::Storage stealing;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "tiles");
    Stealing stealing(smem.stealing);
    const auto load = [&](Load role) {
      p.started(0, isa::block_index()).store(1);
      for (const auto tile : stealing.walk(role, Tiles(p.schedule))) {
        const auto [row, col] = tile.origin();
        ring.producer().acquire().load(p.x.at(row, col));
        p.doers(row / Tile::kRows, col / Tile::kCols).store(isa::block_index());
      }
    };
    Team::wire(ring, stealing).run(load, [&](Sum role) {
      const Coord own{role.warp, isa::lane_index()};
      for (const auto tile : stealing.walk(role, Tiles(p.schedule))) {
        const auto stage = ring.consumer().acquire();
        const Coord at = tile.origin() + own;
        isa::atom<Combine::kAdd>(p.y(at.row, at.col),
                                 stage.template tile<0>()(own.row, own.col).load());
      }
    });
  }
};

}  // namespace tilepipe::testing
