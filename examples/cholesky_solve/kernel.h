// Solves a batch of systems A x = y with positive definite A, one to a block.
#pragma once

#include <tilepipe/ops/tile/device/operations.h>

using namespace tilepipe;

struct CholeskySolve {
  static constexpr int kN = 32;

  struct Params {
    GlobalMatrix<const float> a;  // [batch, N, N]
    GlobalMatrix<const float> y;  // [batch, N]
    GlobalMatrix<float> x;        // [batch, N]
    GlobalMatrix<i32> info;       // [batch]
  };
  struct Smem {
    TileStorage<float, kN, kN> a;
    TileStorage<float, kN> x;
  };

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 item, Smem& smem) {
    const int system = static_cast<int>(item);
    const auto a = smem.a.view();
    const auto x = smem.x.view();
    tile_load(a, p.a, {}, system);
    tile_load(x.transposed(), p.y, {system, 0});
    TileStatus status = tile_cholesky_inplace(a);
    if (status.ok()) status = tile_cholesky_solve_inplace(a, x);
    if (!status.ok()) tile_fill(x, 0);
    tile_store(p.x, x.transposed(), {system, 0});
    if (isa::thread_index() == 0) p.info(0, system).store(status.info);
  }
};
