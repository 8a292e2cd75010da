// D = A * B^T on SM120, dense or block-scaled, summed in f32 in order along K. Not part of the
// public interface.
//
// Persistent blocks with no cluster, since SM120 cannot multicast: one role loads, and 4 x 2 warps
// multiply. Their sums fit in the launch's share of registers, so none move between roles.
#pragma once

#include <tilepipe/ops/blackwell/parts.h>
#include <tilepipe/pipeline/epilogue.h>
#include <tilepipe/pipeline/sm120/warp_mma.h>

namespace tilepipe::detail {

inline constexpr int kSm120MathWarps = 8;

constexpr EmitterConfig sm120_emitter(const BlackwellConfig& c) {
  const EmitterConfig plain{.a_dtype = c.a,
                            .b_dtype = c.b,
                            .b_transposed = true,
                            .block_row_warps = 4,
                            .block_col_warps = 2,
                            .warp_row_tiles = c.tile_m / 4,
                            .warp_col_tiles = c.tile_n / 2,
                            .chunk = c.tile_k};
  if (!c.block_scaled()) return plain;
  if (c.scale_block == 16) return plain.with(BlockScaleMmaConfig::nvfp4());
  return plain.with(c.a == DType::kE2m1 && c.b == DType::kE2m1
                        ? BlockScaleMmaConfig::mxfp4()
                        : BlockScaleMmaConfig::mxfp8(c.a, c.b));
}

template <BlackwellConfig C> struct Sm120Gemm {
  using Parts = BlackwellParts<C>;
  using Math = Role<"math", RoleShape{kSm120MathWarps * kWarpThreads}>;
  using Load = Role<"load", RoleShape{Parts::kLoadThreads}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, typename Parts::Pipe, Math>;
  static constexpr EmitterConfig kEmitter = sm120_emitter(C);
  using Mma = WarpMma<Ring, kEmitter>;
  using Output = Select<C.tma_output, TmaEpilogue<typename Parts::Out, Math, 1>,
                        DirectEpilogue<typename Parts::Out>>;

  using Params = typename Parts::Params;
  struct Smem {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static_assert(sizeof(Smem) <= kSm120SmemBytes,
                "Tiles exceed SM120's 99 KB of shared memory: use fewer stages.");
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, const Params& p,
                                       Smem& smem) {
    Mma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp());
    for (const auto tile : typename Parts::Tiles(p.schedule)) {
      mma.clear();
      TILEPIPE_NO_UNROLL
      for (int k = 0; k < p.k_tiles; ++k) mma.add(consumer.acquire());
      auto& sums = mma.finish();
      const Coord origin = tile.origin();
      p.scale_and_bias.apply(sums.chunks, origin.col + sums.origin(consumer.warp(), 0).col);
      output.write(sums, origin);
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Parts::prefetch(p);
    Ring ring(smem.ring, "operands");
    Team::wire(ring).run([&](Load) { Parts::load(ring.producer(), p); },
                         [&](Math) { multiply(ring.consumer(), p, smem); });
  }
};

}  // namespace tilepipe::detail
