// Products that take the paths of the MMA roles which the built-in kernels leave out.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::testing {

// A * B0^T and A * B1^T at once, in groups of two K tiles, multicast both ways in a 2 x 2 cluster.
struct TwinProducts {
  static constexpr ClusterShape kCluster{2, 2};
  static constexpr Multicast kShareA = kCluster.along_n();
  static constexpr Multicast kShareB = kCluster.along_m();
  static constexpr Layout kA = k_major<bf16>(64, 64);
  static constexpr Layout kB = k_major<bf16>(32, 64);
  using ATile = SMemTile<bf16, kA>;
  using BTile = SMemTile<bf16, kB>;
  using Math = Role<"math", RoleShape{.threads = kWarpgroupThreads}>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Team = ClusterRoles<kCluster, Load, Math>;
  using Ring =
      Link<Team, Load, InputTilePipeline<Payload<ATile, BTile, BTile>, 2, 2>, Math, kCluster>;
  using Tiles = PersistentTiles<64, 32, kCluster>;
  using Output = TmaEpilogue<float, Math>;

  struct Params {
    TmaSource<ATile, kShareA> a;  // [M, K]
    TmaSource<BTile, kShareB> b;  // [2, N, K]
    Output::Sink d;               // [2, M, N]
    TileSchedule schedule;
    int k_tiles;
  };
  struct Smem {
    Output::Storage slabs;
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void load(Ring::Producer producer, const Params& p) {
    for (const auto tile : Tiles(p.schedule)) {
      const auto [m, n] = tile.origin();
      for (int first = 0; first < p.k_tiles; first += 2) {
        auto stage = producer.acquire();
        for (int j = 0; j < min_of(2, p.k_tiles - first); ++j) {
          const int k = 64 * (first + j);
          stage.add(j, p.a.at(m, k), p.b.at(n, k, 0), p.b.at(n, k, 1));
        }
        stage.commit();
      }
    }
  }

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, const Params& p, Smem& smem) {
    DenseMma<Ring> mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    for (const auto tile : Tiles(p.schedule)) {
      mma.start(consumer.acquire(), min_of(2, p.k_tiles));
      for (int k = 2; k < p.k_tiles; k += 2) mma.add(consumer.acquire(), min_of(2, p.k_tiles - k));
      output.write(mma.finish(), {tile.origin(), 0});
      output.write(mma.result(1), {tile.origin(), 1});
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};

// A block-scaled product in groups of two K tiles. Tiles of 96 columns straddle B's scale blocks.
struct GroupedScaledProduct {
  static constexpr Layout kA = k_major<e4m3>(64, 128);
  static constexpr Layout kB = k_major<e4m3>(96, 128);
  static constexpr Layout kScalesA = a_scale_layout(64);
  static constexpr Layout kScalesB = b_scale_layout(96);
  using Pipe =
      BlockScaledTilePipeline<e4m3, e4m3, float, float, kA, kB, kScalesA, kScalesB, 4, 2, 2>;
  using Math = Role<"math", RoleShape{.threads = kWarpgroupThreads}>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, Pipe, Math>;
  using Tiles = PersistentTiles<64, 96>;
  using Output = DirectEpilogue<float>;

  struct Params {
    TmaSource<Pipe::ATile> a;      // [M, K]
    TmaSource<Pipe::BTile> b;      // [N, K]
    TmaSource<Pipe::SFATile> sfa;  // [K / 128, M]
    TmaSource<Pipe::SFBTile> sfb;  // [N / 128, K / 128]
    Output::Sink d;                // [M, N]
    TileSchedule schedule;
    int k_tiles;
  };
  struct Smem {
    Ring::Storage ring;
    Output::Storage none;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void load(Ring::Producer producer, const Params& p) {
    for (const auto tile : Tiles(p.schedule)) {
      const auto [m, n] = tile.origin();
      for (int first = 0; first < p.k_tiles; first += 2) {
        auto stage = producer.acquire();
        for (int j = 0; j < min_of(2, p.k_tiles - first); ++j) {
          const int k = kScaleBlock * (first + j);
          stage.add(j, p.a.at(m, k), p.b.at(n, k), a_scales_at(p.sfa, m, k),
                    b_scales_at(p.sfb, n, k));
        }
        stage.commit();
      }
    }
  }

  TILEPIPE_DEVICE static void multiply(Ring::Consumer consumer, const Params& p, Smem& smem) {
    BlockScaledMma<Ring> mma(consumer);
    Output output(p.d, smem.none, consumer.warp());
    for (const auto tile : Tiles(p.schedule)) {
      for (int k = 0; k < p.k_tiles; k += 2) {
        mma.multiply(consumer.acquire(), tile.origin(), k, min_of(2, p.k_tiles - k));
      }
      output.write(mma.result(), tile.origin());
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};

// A square matrix times itself, with each swizzle and each form of operand, a block to each.
struct OperandForms {
  static constexpr int kSize = 128;
  static constexpr int kSwizzles = 4;
  // Bit 0 of a form transposes B. Above it, 1 transposes A, and 2 takes A from registers.
  static constexpr int kForms = 6;

  template <int SwizzleBytes> struct Square {
    static constexpr Layout kLayout = k_major<bf16>(kSize, kSize, SwizzleBytes);
    using Array = SMemTileArray<bf16, kLayout, 1>;
    using Source = TmaSource<typename Array::Tile>;
  };
  using Output = DirectEpilogue<float>;
  using Result = WarpgroupTile<float, kWarpgroupRows, kSize>;

  struct Params {
    Square<16>::Source x16;
    Square<32>::Source x32;
    Square<64>::Source x64;
    Square<128>::Source x128;
    Output::Sink d;  // [kSwizzles * kForms, kSize, kSize]
  };
  struct Smem {
    Square<128>::Array::Storage x;  // The others are as large, and need less alignment.
    SMemArray<SharedMemBarrier, 1>::Storage loaded;
    Output::Storage none;
  };
  static constexpr BlockShape kShape{.threads = 2 * kWarpgroupThreads};

  template <class Tile, class BTile>
  TILEPIPE_DEVICE static void multiply(Result::Chunk& sums, Tile x, BTile b, int a_form, int warp) {
    const auto finish = [&](const auto& a) {
      mma_async(sums, a, b, false);
      mma_commit();
      mma_wait<0>(sums);
    };
    if (a_form == 0) {
      mma_fence(sums);
      finish(x.template tile<kWarpgroupRows, kSize>(warp >> 2, 0));
    } else if (a_form == 1) {
      mma_fence(sums);
      finish(mma_operand(x.transposed()).template rows<kWarpgroupRows>(warp >> 2));
    } else {
      RegisterTile<float, kSize> wide;
      TILEPIPE_UNROLL
      for (int i = 0; i < wide.kElements; ++i) {
        const Coord at = Result::origin(warp, 0) + wide.coord(i);
        wide[i] = x(at.row, at.col).load().to_float();
      }
      RegisterTile<bf16, kSize> a = convert<bf16>(wide);
      mma_fence(a, sums);
      finish(a);
    }
  }

  template <int SwizzleBytes>
  TILEPIPE_DEVICE static void square(const typename Square<SwizzleBytes>::Source& source,
                                     Smem& smem, Result::Chunk& sums, int warp) {
    const typename Square<SwizzleBytes>::Array::Tile x{smem.x.view().ptr};
    const MbarPtr loaded = smem.loaded.view()[0];
    if (isa::thread_index() == 0) {
      loaded->init();
      isa::fence_mbarrier_init();
    }
    isa::sync_block();
    if (isa::thread_index() == 0) {
      loaded->expect_bytes(kSize * kSize * 2);
      source.at(0, 0).start_tma(x, loaded);
    }
    loaded->wait();
    const int form = isa::block_index() % kForms;
    if (form % 2 == 0) {
      multiply(sums, x, x, form / 2, warp);
    } else {
      multiply(sums, x, x.transposed(), form / 2, warp);
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int warp = isa::warp_index();
    Result result;
    switch (isa::block_index() / kForms) {
      case 0: square<16>(p.x16, smem, result.chunks[0], warp); break;
      case 1: square<32>(p.x32, smem, result.chunks[0], warp); break;
      case 2: square<64>(p.x64, smem, result.chunks[0], warp); break;
      default: square<128>(p.x128, smem, result.chunks[0], warp); break;
    }
    Output(p.d, smem.none, warp).write(result, {Coord{}, isa::block_index()});
  }
};

}  // namespace tilepipe::testing
