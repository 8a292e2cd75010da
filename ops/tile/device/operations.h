// All the tile operations, for a kernel of your own. tiles.h has the rules that they share.
//
//   struct Factor {
//     struct Params { GlobalMatrix<float> a; GlobalPtr<i32> info; };
//     struct Smem { TileStorage<float, 32, 32> a; };
//     static constexpr BlockShape kShape{.threads = kBlockDim};
//     TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
//       tile_load(smem.a.view(), p.a);
//       const TileStatus status = tile_cholesky_inplace(smem.a.view());
//       tile_store(p.a, smem.a.view());
//       if (isa::thread_index() == 0) p.info.store(status.info);
//     }
//   };
#pragma once

#include <tilepipe/ops/tile/device/cholesky.h>
#include <tilepipe/ops/tile/device/elementwise.h>
#include <tilepipe/ops/tile/device/fft.h>
#include <tilepipe/ops/tile/device/load_store.h>
#include <tilepipe/ops/tile/device/matmul.h>
#include <tilepipe/ops/tile/device/reduce.h>
#include <tilepipe/ops/tile/device/tiles.h>
#include <tilepipe/ops/tile/device/triangular.h>
