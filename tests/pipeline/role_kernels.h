// Rings that feed several roles, and MMA roles over groups of tiles.
#pragma once

#include <tilepipe/pipeline/pipeline.h>
#include <tilepipe/pipeline/sm90/affine_weights.h>
#include <tilepipe/pipeline/sm90/unpacking_mma.h>

namespace tilepipe::testing {

// Each stage has two copies of a tile. One role doubles the first in place and stores it by TMA,
// and another sums the rows of the second. The ring is made of the kernel's own arrays.
template <int Cols> struct SharedRingOf {
  using Tile = SMemTile<bf16, k_major<bf16>(64, Cols)>;
  using Pipe = InputTilePipeline<Payload<Tile, Tile>, 2>;
  using Double = Role<"double", RoleShape{.threads = 128}>;
  using Sum = Role<"sum", RoleShape{.threads = 64, .registers = 64}>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 24}>;
  using Team = Roles<BlocksPerSm<2>, Double, Sum, Load>;
  using Ring = Link<Team, Load, Pipe, Consumers<Writing<Double>, Sum>>;

  struct Params {
    TmaSource<Tile> x;
    TmaSink<Tile> doubled;
    GlobalMatrix<float> sums;
  };
  struct Smem {
    typename SMemTileArrayType<bf16, k_major<bf16>(64, Cols), 2>::Storage first, second;
    SMemArray<SharedMemBarrier, 4>::Storage barriers;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(Pipe(smem.barriers.view(), smem.first.view(), smem.second.view()), "tiles");
    const auto load = [&](Load role) {
      for (int row = 0; row < p.x.rows; row += 64)
        ring.producer(role).acquire().load(p.x.at(row, 0), p.x.at(row, 0));
    };
    const auto twice = [&](Double role) {
      for (int row = 0; row < p.x.rows; row += 64) {
        auto first = ring.consumer(role).acquire();
        const auto stage = move(first);
        const auto own = warp_rows(stage.template tile<0>(), role.warp);
        store_tile(own, load_tile(own) * 2);
        role.sync();
        if (role.elect()) p.doubled.store(stage.template tile<0>(), row, 0);
        p.doubled.wait_read();
      }
    };
    Team::wire(ring).run(load, twice, [&](Sum role) {
      auto consumer = ring.consumer(role);
      for (int row = 0; row < p.x.rows; row += 64) {
        const auto stage = consumer.acquire();
        for (int part = consumer.warp(); part < 4; part += Sum::kWarps) {
          store_values(p.sums.window(row + part * kWarpRows, 0),
                       row_sum(load_tile(warp_rows(stage.template tile<1>(), part))));
        }
      }
    });
  }
};
using SharedRing = SharedRingOf<64>;

// One tile of a product, by a bare pipeline in groups of two. `Form` has the tiles and the MMA
// role.
template <class Form> struct GroupedProduct {
  using Pipe = InputTilePipeline<typename Form::Tiles, 2, 2>;
  using Math = Role<"math", RoleShape{.threads = 128}>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Team = Roles<Load, Math>;

  struct Params {
    Form in;
    GlobalMatrix<float> d;
  };
  struct Smem {
    typename Pipe::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Pipe pipe(smem.ring);
    if (isa::thread_index() == 0) pipe.pipeline.init_mbars(1, Math::kWarps);
    const auto load = [&](Load role) {
      for (int k = 0; k < p.in.a.cols; k += 256) {
        auto stage = pipe.producer(role).acquire();
        for (int j = 0; j < 2; ++j) p.in.add(stage, j, k + 128 * j);
        stage.commit();
      }
    };
    Team::wire().run(load, [&](Math role) {
      auto consumer = pipe.consumer(role);
      auto mma = Form::mma(consumer);
      mma.start(consumer.acquire(), {});
      for (int k = 256; k < p.in.a.cols; k += 256)
        mma.add(consumer.acquire(), {.origin = {}, .k = k});
      store_tile(p.d.window(consumer.warp() * kWarpRows, 0), mma.finish().chunks[0]);
    });
  }
};

// A has a scale for each 128 x 128, and B one for each row and 128 of K.
struct PromotedForm {
  using Tiles =
      BlockScaledPayload<SMemTile<e4m3, k_major<e4m3>(64, 128)>,
                         SMemTile<e4m3, k_major<e4m3>(16, 128)>,
                         SMemTile<float, b_scale_layout(64)>, SMemTile<float, a_scale_layout(16)>>;
  TmaSource<Tiles::Tile<0>> a;
  TmaSource<Tiles::Tile<1>> b;
  TmaSource<Tiles::Tile<2>> a_scales;
  TmaSource<Tiles::Tile<3>> b_scales;

  template <class Stage> TILEPIPE_DEVICE void add(const Stage& stage, int j, int k) const {
    stage.add(j, a.at(0, k), b.at(0, k), b_scales_at(a_scales, 0, k), a_scales_at(b_scales, 0, k));
  }
  template <class Ring> TILEPIPE_DEVICE static auto mma(InputConsumer<Ring> consumer) {
    return PromotedMma(consumer);
  }
};

// A is FP8 weights with a scale for each 128 x 128, and B is tokens.
struct UnpackingForm {
  using Weights =
      AffineWeights<AffineScheme{.element = DType::kE4m3, .scale = DType::kF32, .square = true},
                    bf16, 64>;
  using Tiles = Weights::PayloadWith<SMemTile<bf16, k_major<bf16>(16, 128)>>;
  TmaSource<Weights::Values> a;
  TmaSource<Tiles::Tile<0>> b;
  TmaSource<Weights::Scales> a_scales;

  template <class Stage> TILEPIPE_DEVICE void add(const Stage& stage, int j, int k) const {
    stage.add(j, b.at(0, k), a.at(0, k), b_scales_at(a_scales, 0, k));
  }
  template <class Ring> TILEPIPE_DEVICE static auto mma(InputConsumer<Ring> consumer) {
    return UnpackingMma<Ring, Weights>(consumer);
  }
};

using GroupedPromoted = GroupedProduct<PromotedForm>;
using GroupedUnpacking = GroupedProduct<UnpackingForm>;

}  // namespace tilepipe::testing
