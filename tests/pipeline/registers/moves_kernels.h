// Tiles on their way between global memory, registers and shared memory, and into MMAs.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::testing {

// Takes 64 x 128 through shared tiles of three layouts. For each it writes one batch that the warps
// stored and single threads loaded, and one the other way, so that no two faults can cancel. The
// last batch gets a transposed tile and vectors.
template <class T> struct Moves {
  using Swizzled = SMemTileArray<T, k_major<T>(64, 128), 1>;
  using Turned = SMemTileArray<T, k_major<T>(128, 64, sizeof(T) == 1 ? 64 : 128), 1>;
  using Odd = SMemTileArray<T, Layout::tuple(Layout::leaf(64, 129), Layout::leaf(128, 1)), 1>;
  static constexpr int kBatches = 7;
  struct Params {
    GlobalMatrix<const T> x;
    GlobalMatrix<T> out;
    Coord origin;
  };
  struct Smem {
    typename Swizzled::Storage swizzled;
    typename Turned::Storage turned;
    typename Odd::Storage odd;
  };
  static constexpr BlockShape kShape{};

  template <class View>
  TILEPIPE_DEVICE static void through(View tile, int batch, const Params& p, Site site) {
    const int row = isa::warp_index() * kWarpRows;
    const auto own = warp_rows(tile, isa::warp_index());
    store_tile(own, load_tile<128>(p.x.window(p.origin.row + row, p.origin.col)), site);
    isa::sync_block();
    for (int i = isa::thread_index(); i < View::kSize; i += kWarpgroupThreads) {
      p.out(i / 128, i % 128, batch).store(tile(i / 128, i % 128).load());
      tile(i / 128, i % 128).store(p.x.template load<1>(i / 128, i % 128)[0]);
    }
    isa::sync_block();
    store_tile(p.out.window(row, 0, batch + 1), load_tile(own, site));
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const auto tile = smem.swizzled.view()[0];
    // A trace names the accesses that must meet no bank conflict "fast".
    through(tile, 0, p, Site{"fast", 1});
    through(smem.turned.view()[0].transposed(), 2, p,
            sizeof(T) > 1 ? Site{"fast", 2} : Site::here());
    through(smem.odd.view()[0], 4, p, Site::here());
    if (isa::warp_index() > 0) return;
    const auto odd = smem.odd.view()[0];
    store_tile(p.out.window(0, 0, 6).transposed(), load_tile<32>(p.x.window(1, 2).transposed()),
               15);
    isa::sync_warp();
    store_values(odd, load_row_values(tile, 5, 3), 0, 100);
    store_values(odd, load_col_values<16>(tile, 7, 10), 1, 8);
    isa::sync_warp();
    store_values(p.out.window(0, 20, 6), load_row_values(odd, 0, 100));
    store_values(p.out.window(0, 21, 6).transposed(), load_col_values<16>(odd, 1, 8));
  }
};

// a[64, 64] * b[32, 64]^T with A in registers: by the warpgroup, by each warp with B in shared
// memory, and by each warp with B in registers.
template <class T> struct Products {
  using BTiles = SMemTileArray<T, k_major<T>(32, 64, 64), 1>;
  struct Params {
    GlobalMatrix<const float> a;
    GlobalMatrix<const T> b;
    GlobalMatrix<float> out;
  };
  struct Smem {
    typename BTiles::Storage b;
  };
  using Math = Role<"math", RoleShape{.threads = kWarpgroupThreads}>;
  static constexpr BlockShape kShape = Roles<Math>::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Roles<Math>::wire().run([&](Math role) {
      const int row = role.warp * kWarpRows;
      const auto b = smem.b.view()[0];
      if (row < 32) store_tile(warp_rows(b, role.warp), load_tile<64>(p.b.window(row, 0)));
      role.sync();
      auto a = convert<T>(load_tile<64>(p.a.window(row, 0)));
      RegisterTile<SumOf<T>, 32> sums;
      mma_start(sums, a, b, false);
      mma_wait<0>(sums, a);
      store_tile(p.out.window(row, 0, 0), sums);
      sums = {};
      warp_mma(sums, a, b);
      store_tile(p.out.window(row, 0, 1), sums);
      for (int col = 0; col < 32; col += 16) {
        RegisterTile<SumOf<T>, 16> part;
        part = {};
        warp_mma(part, a, load_tile<64>(p.b.window(col, 0)));
        store_tile(p.out.window(row, col, 2), part);
      }
    });
  }
};

using MovesOfF32 = Moves<float>;
using MovesOfBf16 = Moves<bf16>;
using MovesOfE4m3 = Moves<e4m3>;
using ProductsOfF16 = Products<f16>;
using ProductsOfE4m3 = Products<e4m3>;
using ProductsOfI8 = Products<i8>;

}  // namespace tilepipe::testing
