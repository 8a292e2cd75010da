// Writes what the tile vocabulary makes of a 16 x 32 matrix, a batch for each expression.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::testing {

struct TileAlgebra {
  using Tile = RegisterTile<float, 32>;
  using Math = Role<"math", RoleShape{.threads = 96}>;
  static constexpr float kNearOne = 1 + 0x1p-23F;

  struct Params {
    GlobalMatrix<const float> x;
    GlobalMatrix<float> out;
    int one;
  };
  struct Smem {
    WarpScratch<Math, Tile>::Storage scratch;
  };
  static constexpr BlockShape kShape = Roles<Math>::kShape;

  TILEPIPE_DEVICE static void compute(Math role, const Params& p, Smem& smem) {
    int plane = 0;
    const auto write = [&](const auto& values) {
      if (role.warp == plane % 3) store_tile(p.out.window(0, 0, plane), broadcast<Tile>(values));
      ++plane;
    };
    const Tile x = load_tile<32>(p.x.window(0, 0));
    const auto half = convert<f16>(x);
    const RowValues rows = load_row_values(p.x.window(0, 0));
    const auto cols = load_col_values<32>(p.x.window(0, 0));
    Tile changed;
    changed = {};
    changed += x + rows;
    changed *= 2;
    changed -= x * cols;
    changed /= 8;
    Tile swapped = x;
    set_columns(swapped, 0, convert<float>(transpose(columns<16>(half, p.one))));
    set_columns(swapped, p.one, transpose(columns<16>(x, 0) / 3));
    Tile across = x;
    for (int i = 0; i < 2; ++i)
      set_columns(across, i, broadcast<RegisterTile<float, 16>>(transpose(rows)));
    const Tile positive = abs(x) + 2;

    write(x + rows - cols * 2);
    write(rows * cols);
    write(3 - x * rows);
    write(-(x * x) / 4 + half * cols);
    write(changed);
    write(max(x, rows) + min(cols, 1) + abs(x));
    write(mapped(x, rows, cols, [](float a, float b, float c) { return a < 0 ? b : c; }));
    write(row_indices() * 100 + col_indices<32>());
    write(tril(x, 3, 99) + triu(x, -2));
    write(first_rows(first_cols(x, 21, 50), 11, 60));
    write(row_min(x) + 16 * row_max(half) + 256 * row_sum(x * x));
    write(col_min(x) + 16 * col_max(x) + 256 * col_sum(x));
    write(row_cumsum(x) + 512 * row_cumsum(cols));
    write(col_cumsum(x) + 512 * col_cumsum(rows));
    write(swapped);
    write(transpose(columns<16>(cols, p.one)) + 16 * value_at(cols, 20 + p.one) +
          256 * value_at(rows, 12 + p.one));
    write(tile_col(x, 26 + p.one) + 16 * tile_row(x, 9 + p.one));
    write(across);
    write(convert<float>(convert<i8>(x * 30)) + 256 * convert<float>(convert<u8>(x * 60)));
    write(convert<bf16>(convert<e5m2>(half)) + convert<i32>(x * 0.5F));
    write(
        reduce_warps(role, smem.scratch.view(), x * static_cast<float>(role.warp) + rows, Plus{}));
    write(x * kNearOne * 1 - x);
    write(x * kNearOne - x);
    write(exp2(x));
    write(exp(x));
    write(log2(positive));
    write(log(positive));
    write(sqrt(positive));
    write(rsqrt(positive));
    write(reciprocal(positive));
    write(tanh(x));
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Roles<Math>::wire().run([&](Math role) { compute(role, p, smem); });
  }
};

}  // namespace tilepipe::testing
