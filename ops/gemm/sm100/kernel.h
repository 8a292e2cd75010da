// D = A * B^T on SM100, plain or block-scaled, summed in f32 in order along K.
//
// Persistent blocks of three roles. The accumulators are in tensor memory, where one tile's MMAs
// run while the epilogue stores the tile before.
#pragma once

#include <tilepipe/ops/gemm/device/detail/blackwell_operands.h>
#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/sm100/output_pipeline.h>
#include <tilepipe/pipeline/sm100/tensor_memory_mma.h>

namespace tilepipe::detail {

template <GemmConfig C, class Custom = NoStep> struct Sm100Gemm {
  static constexpr BlackwellTiles kTiles = BlackwellTiles::of_sm100(C);
  using Operands = BlackwellOperands<kTiles>;
  using Loop = MainLoop<C, Operands>;
  using Queue = typename Loop::Queue;
  using Store = Role<"epilogue", RoleShape{kWarpgroupThreads}>;
  using Load = Role<"load", RoleShape{Operands::kLoadThreads}>;
  using Math = Role<"mma", RoleShape{kWarpThreads}>;
  using Team = Roles<Store, Load, Math>;
  using Ring = Link<Team, Load, InputTilePipeline<typename Operands::Tiles, C.stages>, Math>;

  static constexpr int kScaleColumns = scale_columns<Ring>();
  static constexpr int kAccumulators = min_of((kTmemColumns - kScaleColumns) / C.tile_n, 2);
  using Accumulators =
      OutputLink<Team, Math, OutputTilePipeline<kAccumulators, C.tile_n>, Store, kScaleColumns>;
  using Out = FloatOf<C.output>;
  using Output = Select<C.tma_output, TmaEpilogue<Out, Store, C.output_slots, Loop::kClips>,
                        DirectEpilogue<Out>>;
  // The epilogue works on this many columns of D at a time. A gate makes them from two slices.
  static constexpr int kSliceCols = 64;
  static constexpr int kSlices = C.epilogue.gate == Gate::kNone ? 1 : 2;
  using Rows = WarpgroupTile<float, kWarpgroupRows, kSlices * kSliceCols, kSliceCols>;

  using Params = typename Operands::template Params<typename Output::Sink>;
  struct Smem : Loop::IndexStorage {
    typename Ring::Storage ring;
    typename Output::Storage slabs;
    typename Accumulators::Storage accumulators;
  };
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void multiply(typename Ring::Consumer consumer, Queue queue,
                                       Accumulators& accumulators, const Params& p) {
    const TensorMemoryMma<Ring> tensor_cores(accumulators.spare_columns());
    for (const auto work : queue) {
      auto mma = tensor_cores.into(accumulators.producer());
      static_assert(MmaRole<decltype(mma)>);
      mma.start(Loop::acquire(consumer, work, 0));
      TILEPIPE_NO_UNROLL
      for (int k = 1; k < work.k_tiles(); ++k) mma.add(Loop::acquire(consumer, work, k));
      mma.finish();
    }
  }

  TILEPIPE_DEVICE static void store(Store role, Queue queue, Accumulators& accumulators,
                                    const Params& p, Smem& smem) {
    Output output(p.d, smem.slabs, role.warp, 0);
    for (const auto work : queue) {
      const OutputPlace place = work.place();
      const auto accumulator = accumulators.consumer();
      TILEPIPE_NO_UNROLL
      for (int col = 0; col < C.tile_n && place.origin.col + col < place.col_end;
           col += Rows::kCols) {
        TILEPIPE_UNROLL
        for (int half = 0; half < 2; ++half) {
          Rows rows;
          TILEPIPE_UNROLL
          for (int i = 0; i < kSlices; ++i) {
            const int first = C.halves() ? (col + i * C.tile_n) / 2 : col + i * kSliceCols;
            rows.chunks[i] = accumulator.template load_chunk<kSliceCols>(half, first);
          }
          write_rows<C, Custom>(output, p.epilogue, rows, place,
                                {role.warp * kWarpThreads + half * kWarpRows, col});
        }
      }
    }
    output.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Operands::prefetch(p);
    Ring ring(smem.ring, "operands");
    Accumulators accumulators(smem.accumulators, "accumulators");
    const auto team = Team::wire(ring, accumulators);
    const Queue queue = Loop::queue(p, smem);
    team.run([&](Load) { Loop::load(ring.producer(), queue, p); },
             [&](Math) { multiply(ring.consumer(), queue, accumulators, p); },
             [&](Store role) { store(role, queue, accumulators, p, smem); });
  }
};

}  // namespace tilepipe::detail
