// D = A * B^T on SM120, for every kind of operand and every schedule.
//
// It has Hopper's roles: one loads, and one or two warpgroups multiply, here with mma.sync. SM120
// cannot multicast, so a cluster only splits K.
#pragma once

#include <tilepipe/ops/gemm/device/detail/microscaled_operands.h>
#include <tilepipe/ops/gemm/device/detail/walk.h>
#include <tilepipe/ops/gemm/sm90/affine_kernel.h>
#include <tilepipe/ops/gemm/sm90/unpacking_kernel.h>
#include <tilepipe/pipeline/sm120/unpacking_mma.h>
#include <tilepipe/pipeline/sm120/warp_mma.h>
#include <tilepipe/pipeline/turns.h>

namespace tilepipe::detail {

constexpr EmitterConfig sm120_emitter(const GemmConfig& c) {
  const bool swapped = c.swapped();
  const int warps = c.schedule == Schedule::kPingPong ? 4 : 4 * c.warpgroups();
  // Gates and the scales of D join columns from all across a tile, so one warp holds whole rows.
  const int across = swapped || c.epilogue.gate != Gate::kNone || size_of(c.output) == 1 ? 1 : 2;
  const EmitterConfig plain{.a_dtype = swapped ? c.input_b : c.input,
                            .b_dtype = swapped ? c.input : c.input_b,
                            .b_transposed = true,
                            .block_row_warps = warps / across,
                            .block_col_warps = across,
                            .warp_row_tiles = (swapped ? c.tile_n : c.tile_m) / (warps / across),
                            .warp_col_tiles = (swapped ? c.tile_m : c.tile_n) / across,
                            .chunk = c.tile_k(),
                            .spread_fp4 = c.spreads_fp4};
  if (c.scale_block == 0 && !c.power_of_two_scales) return plain;
  if (c.scale_block == 16) return plain.with(BlockScaleMmaConfig::nvfp4());
  return plain.with(c.input == DType::kE2m1 && c.input_b == DType::kE2m1
                        ? BlockScaleMmaConfig::mxfp4()
                        : BlockScaleMmaConfig::mxfp8(plain.a_dtype, plain.b_dtype));
}

// Any operands, with SM120's MMA role.
template <GemmConfig C, class Operands> struct WithWarpMma : Operands {
  static constexpr EmitterConfig kEmitter = sm120_emitter(C);
  template <class Ring> using Mma = WarpMma<Ring, kEmitter>;
};
template <class Operands> struct WithUnpackingWarpMma : Operands {
  template <class Ring> using Mma = UnpackingWarpMma<Ring, typename Operands::Weights>;
};

template <GemmConfig C, class Custom = NoStep,
          class Operands =
              WithWarpMma<C, Select<(C.scale_block > 0), MicroscaledOperands<C>, GemmOperands<C>>>>
struct Sm120Gemm {
  using Parts = GemmParts<C, Custom, Operands>;
  using Queue = typename Parts::Queue;
  using Team = typename Parts::Team;
  using Load = typename Parts::Load;
  using Math = typename Parts::Math;
  using Ring = typename Parts::Ring;
  using Mma = typename Parts::Mma;
  static_assert(MmaRole<Mma>);
  using Split = ClusterSum<Team, Math, typename Mma::Result>;
  using Stealing = Select<C.steals, WorkStealing<Team, Load, Math>, NoStealing>;

  using Params = typename Parts::Params;
  struct Smem : Parts::IndexStorage, Stealing::Storage, Split::Storage {
    typename Parts::Output::Storage slabs;
    typename Ring::Storage ring;
  };
  static_assert(sizeof(Smem) <= kSm120SmemBytes,
                "Tiles exceed SM120's 99 KB of shared memory: use fewer stages.");
  static constexpr BlockShape kShape = Parts::kShape;

  TILEPIPE_DEVICE static void add_stages(Mma& mma, typename Ring::Consumer consumer,
                                         const typename Parts::Work& work) {
    // TMA brings whole atoms of scales, of which a small tile has a part.
    if constexpr (C.scale_block > 0 && C.tma_scales) {
      const Coord at{work.origin().row % kScaleAtomRows, work.origin().col % kScaleAtomRows};
      mma.scales_from(kOutputForm<C> == OutputForm::kTransposed ? Coord{at.col, at.row} : at);
    }
    mma.start(Parts::acquire(consumer, work, 0), work.stage(0));
    const int k_tiles = work.k_tiles();
    TILEPIPE_NO_UNROLL
    for (int k = 1; k < k_tiles; ++k) mma.add(Parts::acquire(consumer, work, k), work.stage(k));
  }

  template <class Range>
  TILEPIPE_DEVICE static void multiply(Math role, typename Ring::Consumer consumer, Range queue,
                                       Split& split, const Params& p, Smem& smem) {
    Mma mma(consumer);
    RowWriter<C, Custom, Math> writer(p.d, smem.slabs, role.warp);
    TileTurns<Math> turns(role);
    for (const auto work : queue) {
      if (!turns.takes_tile(consumer, work.k_tiles())) continue;
      Parts::prefetch_addends(p, work, consumer.warp());
      turns.take();
      add_stages(mma, consumer, work);
      turns.pass();
      auto& sums = mma.finish();
      if (!split.add(sums, consumer.warp())) continue;
      TILEPIPE_UNROLL
      for (int i = 0; i < Mma::Result::kChunks; ++i)
        writer.write(p.epilogue, sums.chunks[i], work.place(), sums.origin(consumer.warp(), i));
    }
    turns.finish();
    writer.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Operands::prefetch(p);
    Ring ring(smem.ring, "operands");
    Split split(smem);
    Stealing stealing(smem);
    const auto team = wire_gemm<C, Team>(ring, split, stealing);
    const Queue queue = Parts::queue(p, smem);
    team.run([&](Load role) { load_work<C, Parts>(ring, stealing, role, queue, p); },
             [&](Math role) {
               multiply(role, ring.consumer(), work_of<C>(stealing, role, queue), split, p, smem);
             });
  }
};

template <GemmConfig C, UnpackingConfig U, class Custom = NoStep>
using Sm120UnpackingGemm = Sm120Gemm<C, Custom, WithUnpackingWarpMma<UnpackingOperands<C, U>>>;
template <GemmConfig C, UnpackingConfig U, class Custom = NoStep>
using Sm120AffineGemm = Sm120Gemm<C, Custom, WithUnpackingWarpMma<AffineOperands<C, U>>>;

}  // namespace tilepipe::detail
