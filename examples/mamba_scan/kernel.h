// The Mamba-2 scan (SSD), forward, in chunks of 64 steps, with one block for each head:
// S[t] = exp(dt[t] * a) * S[t - 1] + dt[t] * B[t] x[t]^T, and y[t] = C[t]^T S[t].
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct MambaScan {
  static constexpr int kChunk = 64, kDim = 64;
  using Tile = SMemTile<bf16, k_major<bf16>(kChunk, kDim)>;
  using Steps = SMemTile<float, Layout::row_major(1, kChunk)>;
  using State = SMemTileArray<bf16, k_major<bf16>(kDim, kDim), 1>;
  using Sums = RegisterTile<float, 64>;
  using Load = Role<"load", RoleShape{.threads = 32}>;
  using Math = Role<"math", RoleShape{.threads = 128}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile, Tile, Tile, Steps>, 3>, Math>;

  struct Params {
    TmaSource<Tile> x, b, c;      // [heads, length, 64]
    AsyncSource<Steps> dt;        // [heads, length]. Not TMA, as rows have any length.
    GlobalMatrix<const float> a;  // [heads]
    GlobalMatrix<bf16> y;         // [heads, length, 64]
  };
  struct Smem {
    Ring::Storage ring;
    State::Storage state;
  };
  static constexpr BlockShape kShape = Team::kShape;

  // Past the end all four read as 0, which leaves the state alone.
  TILEPIPE_DEVICE static void load(Ring::Producer producer, const Params& p, int head) {
    for (int t = 0; t < p.y.rows; t += kChunk) {
      producer.acquire().load(p.x.at(t, 0, head), p.b.at(t, 0, head), p.c.at(t, 0, head),
                              p.dt.at(head, t));
    }
  }

  TILEPIPE_DEVICE static void scan(Math role, Ring::Consumer consumer, State::Tile carried,
                                   const Params& p, int head) {
    const int top = role.warp * kWarpRows;
    const float a = p.a(0, head).load();
    Sums state, scores, y;  // The state is S^T: x's dimension by B's.
    state = 0;
    for (int t = 0; t < p.y.rows; t += kChunk) {
      store_tile(warp_rows(carried, role.warp), state);
      role.sync();

      const auto stage = consumer.acquire();
      const auto [x, b, c, steps] = stage.tiles();

      // The log of the decay since the chunk's start: by column, by row, and at its end.
      const auto dt = load_col_values<kChunk>(steps);
      const auto cols = row_cumsum(dt * a);
      const RowValues rows = transpose(columns<kWarpRows>(cols, role.warp));
      const float end = value_at(cols, kChunk - 1);

      // S^T = decay * S^T + (x^T, each step decayed to the chunk's end) B
      const auto xt = load_tile(warp_rows(x.transposed(), role.warp));
      auto inputs = convert<bf16>(xt * (exp(end - cols) * dt));
      state *= exp(broadcast<RowValues>(end));
      // No MMA starts before that scaling, or ptxas injects a wait (C7517).
      mma_start(scores, c, b, false);
      mma_start(y, c, carried, false);
      mma_start(state, inputs, b.transposed(), true);

      // y = decay * C S + (C B^T, masked by the decays) x
      mma_wait<1>(scores, y);
      auto weights = convert<bf16>(tril(scores * exp(rows - cols) * dt, top));
      y *= exp(rows);
      mma_start(y, weights, x.transposed(), true);
      mma_wait<0>(state, y);
      store_tile(p.y.window(t + top, 0, head), y);
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int head = isa::block_index();
    Ring ring(smem.ring, "chunks");
    Team::wire(ring).run(
        [&](Load) { load(ring.producer(), p, head); },
        [&](Math role) { scan(role, ring.consumer(), smem.state.view()[0], p, head); });
  }
};
