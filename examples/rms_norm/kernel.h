// RMSNorm, y = x / sqrt(mean(x^2) + epsilon) * weight, over bf16 rows of up to 4096: a pipeline
// with no MMA. Three roles stand in a chain, so loads and stores both run ahead of the arithmetic.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct RmsNorm {
  static constexpr int kRows = 4;
  static constexpr int kMaxCols = 4096;
  using Tile = SMemTile<bf16, panel_major(kRows, kMaxCols, 256)>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Scale = Role<"scale", RoleShape{.threads = kRows * kWarpThreads}>;
  using Store = Role<"store", RoleShape{.threads = 1}>;
  using Team = Roles<Scale, Load, Store>;
  using In = Link<Team, Load, InputTilePipeline<Payload<Tile>, 4>, Scale>;
  using Out = Link<Team, Scale, InputTilePipeline<Payload<Tile>, 2>, Store>;
  using Tiles = PersistentTiles<kRows, kMaxCols>;

  struct Params {
    TmaSource<Tile> x;
    TmaSink<Tile> y;
    GlobalMatrix<const bf16> weight;
    TileSchedule schedule;
    float epsilon;
  };
  struct Smem {
    In::Storage in;
    Out::Storage out;
  };
  static constexpr BlockShape kShape = Team::kShape;

  // A warp takes a row, 16 bytes to a lane at a time.
  TILEPIPE_DEVICE static void scale(In::Consumer in, Out::Producer out, int thread,
                                    const Params& p) {
    constexpr int kPieces = kMaxCols / (8 * kWarpThreads);
    const auto own = [&](auto tile) {
      return tile.template vectors<8>().template distribute<Layout::row_major(kRows, kWarpThreads)>(
          thread);
    };
    Vector<bf16, 8> weight[kPieces];
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieces; ++i)
      weight[i] = p.weight.load<8>(0, 8 * (i * kWarpThreads + isa::lane_index()));

    for ([[maybe_unused]] const auto tile : Tiles(p.schedule)) {
      const auto full = in.acquire();
      const auto x = own(full.tile<0>());
      float squares[2] = {};
      TILEPIPE_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const Vector<bf16, 8> piece = x(i).load<8>();
        TILEPIPE_UNROLL
        for (int j = 0; j < 8; ++j) {
          squares[j % 2] =
              isa::fma_rn(isa::cvt<float>(piece[j]), isa::cvt<float>(piece[j]), squares[j % 2]);
        }
      }
      const float sum = reduce_lanes(squares[0] + squares[1], Plus{});
      const float factor = isa::rsqrt_approx(sum / static_cast<float>(p.x.cols) + p.epsilon);

      auto empty = out.acquire();
      const auto y = own(empty.tile<0>());
      TILEPIPE_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const Vector<bf16, 8> piece = x(i).load<8>();
        const auto scaled = [&](int j) {
          return isa::cvt<float>(piece[j]) * factor * isa::cvt<float>(weight[i][j]);
        };
        Vector<Vector<bf16, 2>, 4> pairs;
        TILEPIPE_UNROLL
        for (int j = 0; j < 4; ++j) pairs[j] = isa::cvt<bf16>(scaled(2 * j), scaled(2 * j + 1));
        y(i).store(bit_cast<Vector<bf16, 8>>(pairs));
      }
      empty.commit();
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    In in(smem.in, "rows");
    Out out(smem.out, "results");
    Team::wire(in, out).run(
        [&](Load) {
          for (const auto tile : Tiles(p.schedule))
            in.producer().acquire().load(p.x.at(tile.origin().row, 0));
        },
        [&](Scale role) { scale(in.consumer(), out.producer(), role.thread(), p); },
        [&](Store) {
          for (const auto tile : Tiles(p.schedule)) {
            const auto stage = out.consumer().acquire();
            p.y.store(stage.tile<0>(), tile.origin().row, 0);
            p.y.wait_read();  // The stage is released only after TMA has read it.
          }
        });
  }
};
