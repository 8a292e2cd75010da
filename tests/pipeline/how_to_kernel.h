// What docs/how-to/ shows: y = 2 * x^T, by two products with a computed identity matrix.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::testing {

template <class Tile> struct IdentitySource {
  struct Box {
    static constexpr int kTmaBytes = 0;  // TMA brings nothing.
    static constexpr Multicast kMulticast{};
    Coord origin;
    Site site;

    constexpr void start_tma(Tile /*tile*/, MbarPtr /*full*/, int /*rank*/) const {}
    template <int Threads> TILEPIPE_DEVICE void copy_by_threads(Tile tile, int thread) const {
      for (int i = thread; i < Tile::kSize; i += Threads) {
        const Coord at{i / Tile::kCols, i % Tile::kCols};
        const float value = origin.row + at.row == origin.col + at.col ? 1 : 0;
        tile(at.row, at.col).store(isa::cvt<typename Tile::Element>(value), site);
      }
    }
  };

  constexpr Box at(int row, int col, Site site = Site::here()) const { return {{row, col}, site}; }
  constexpr void prefetch() const {}
};

struct HowTo {
  using Tiles = SMemTileArray<bf16, k_major<bf16>(64, 64), 1>;
  using Tile = Tiles::Tile;
  using Load = Role<"load", RoleShape{.threads = 32}>;
  using Math = Role<"math", RoleShape{.threads = 128}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile, Tile>, 1>, Math>;
  static_assert(TileSource<IdentitySource<Tile>, Tile>);

  struct Params {
    TmaSource<Tile> x;
    TmaSink<Tile> y;
  };
  struct Smem {
    Tiles::Storage result;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    const auto load = [&](Load) {
      const IdentitySource<Tile> identity;
      ring.producer().acquire().load(p.x.at(0, 0), identity.at(0, 0));
    };
    Team::wire(ring).run(load, [&](Math role) {
      const auto stage = ring.consumer().acquire();
      const auto [x, one] = stage.tiles();
      RegisterTile<float, 64> sums;
      mma_start(sums, x, one, false);
      mma_wait<0>(sums);
      const auto result = smem.result.view()[0];
      store_tile(warp_rows(result, role.warp), sums * 2);  // Rounds to the tile's bf16.
      role.sync();
      mma_start(sums, result.transposed(), one, false);
      mma_wait<0>(sums);
      role.sync();  // Every warp's MMA has finished reading it.
      store_tile(warp_rows(result, role.warp), sums);
      role.sync();
      if (role.elect()) p.y.store(result, 0, 0);
      p.y.wait_read();
    });
  }
};

}  // namespace tilepipe::testing
