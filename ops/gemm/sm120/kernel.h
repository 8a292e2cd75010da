// D = A * B^T on SM120, plain or block-scaled, summed in f32 in order along K.
//
// Persistent blocks with no cluster, since SM120 cannot multicast: one role loads, and 8 warps
// multiply. Their accumulators fit the launch's share of registers, so none move between roles.
#pragma once

#include <tilepipe/ops/gemm/device/detail/blackwell_operands.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/sm120/warp_mma.h>

namespace tilepipe::detail {

inline constexpr int kSm120MathWarps = 8;

constexpr EmitterConfig sm120_emitter(const GemmConfig& c) {
  // A gate joins columns from all across a tile, so one warp must hold whole rows.
  const int across = c.epilogue.gate == Gate::kNone ? 2 : 1;
  const int down = kSm120MathWarps / across;
  const EmitterConfig plain{.a_dtype = c.input,
                            .b_dtype = c.input_b,
                            .b_transposed = true,
                            .block_row_warps = down,
                            .block_col_warps = across,
                            .warp_row_tiles = c.tile_m / down,
                            .warp_col_tiles = c.tile_n / across,
                            .chunk = c.tile_k()};
  if (c.scale_block == 0) return plain;
  if (c.scale_block == 16) return plain.with(BlockScaleMmaConfig::nvfp4());
  return plain.with(c.input == DType::kE2m1 && c.input_b == DType::kE2m1
                        ? BlockScaleMmaConfig::mxfp4()
                        : BlockScaleMmaConfig::mxfp8(c.input, c.input_b));
}

template <GemmConfig C, class Custom = NoStep> struct Sm120Gemm {
  static constexpr BlackwellTiles kTiles = BlackwellTiles::of_sm120(C);
  static constexpr EmitterConfig kEmitter = sm120_emitter(C);
  using Operands = BlackwellOperands<kTiles>;
  using Loop = MainLoop<C, Operands>;
  using Queue = typename Loop::Queue;
  using Math = Role<"math", RoleShape{kSm120MathWarps * kWarpThreads}>;
  using Load = Role<"load", RoleShape{Operands::kLoadThreads}>;
  using Team = Roles<Math, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<typename Operands::Tiles, C.stages>, Math>;
  using Mma = WarpMma<Ring, kEmitter>;
  static_assert(MmaRole<Mma>);
  using Out = FloatOf<C.output>;
  using Output = Select<C.tma_output, TmaEpilogue<Out, Math, C.output_slots, Loop::kClips>,
                        DirectEpilogue<Out>>;
  using Rows = WarpgroupTile<float, kWarpgroupRows, kEmitter.warp_col_tiles>;

  using Params = typename Operands::template Params<typename Output::Sink>;
  struct Smem : Loop::IndexStorage {
    typename Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static_assert(sizeof(Smem) <= kSm120SmemBytes,
                "Tiles exceed SM120's 99 KB of shared memory: use fewer stages.");
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, Queue queue,
                                       const Params& p, Smem& smem) {
    Mma mma(consumer);
    Output output(p.d, smem.slabs, consumer.warp(), 0);
    for (const auto work : queue) {
      mma.clear();
      TILEPIPE_NO_UNROLL
      for (int k = 0; k < work.k_tiles(); ++k) mma.add(Loop::acquire(consumer, work, k));
      const auto& accumulator = mma.finish();
      TILEPIPE_UNROLL
      for (int i = 0; i < Mma::Result::kChunks; ++i) {
        write_rows<C, Custom>(output, p.epilogue, Rows{{accumulator.chunks[i]}}, work.place(),
                              accumulator.origin(consumer.warp(), i));
      }
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Operands::prefetch(p);
    Ring ring(smem.ring, "operands");
    const auto team = Team::wire(ring);
    const Queue queue = Loop::queue(p, smem);
    team.run([&](Load) { Loop::load(ring.producer(), queue, p); },
             [&](Math) { multiply(ring.consumer(), queue, p, smem); });
  }
};

}  // namespace tilepipe::detail
