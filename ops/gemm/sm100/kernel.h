// D = A * B^T on SM100, for every kind of operand.
//
// One role loads, and one warp issues the MMAs, for its block or for a pair. Eight warps take each
// finished accumulator into registers and free it at once, so the next tile's MMAs run while they
// store. Where the operands need it, those warps also promote each stage's sums or unpack its
// weights, or a further warp rewrites its scales.
#pragma once

#include <tilepipe/ops/gemm/device/detail/microscaled_operands.h>
#include <tilepipe/ops/gemm/sm100/parts.h>
#include <tilepipe/ops/gemm/sm90/affine_kernel.h>
#include <tilepipe/ops/gemm/sm90/unpacking_kernel.h>

namespace tilepipe::detail {

template <GemmConfig C, class Custom = NoStep,
          class Operands = Select<(C.scale_block > 0), MicroscaledOperands<C>, GemmOperands<C>>>
struct Sm100Gemm {
  using Parts = Sm100Parts<C, Operands>;
  using Loop = MainLoop<C, Operands>;
  using Queue = typename Loop::Queue;
  using Work = typename Loop::Work;
  using Links = typename Parts::Links;
  using Math = typename Parts::Math;
  using Writer = RowWriter<C, Custom, Math>;
  static constexpr int kCols = Parts::kCols;
  using Rows = RegisterTile<float, kCols>;

  using Params = typename Operands::template Params<typename Writer::Output::Sink>;
  using Smem = typename Parts::Smem;
  static constexpr BlockShape kShape = Parts::Team::kShape;

  TILEPIPE_DEVICE static void issue(typename Parts::Issue role, Queue queue, Links& links) {
    const typename Parts::Mma tensor_cores(links.accumulators.spare_columns());
    const auto next = [&](const Work& work, int step) {
      if constexpr (Parts::kWaitsForReady) {
        return links.ready.acquire(links.ring, role);
      } else {
        return Loop::acquire(links.ring.consumer(role), work, step);
      }
    };
    auto all_work = work_of<C>(links.stealing, role, queue);
    if (!tensor_cores.issues()) {
      for (const Work work : all_work) {
        TILEPIPE_NO_UNROLL
        for (int k = 0; !Parts::kWaitsForReady && k < work.k_tiles(); ++k)
          tensor_cores.relay(next(work, k));
      }
      return;
    }
    for (const Work work : all_work) {
      const int k_tiles = work.k_tiles();
      if constexpr (Parts::kPromotes) {
        TILEPIPE_NO_UNROLL
        for (int k = 0; k < k_tiles; ++k) {
          auto stage = next(work, k);
          tensor_cores.start(links.accumulators.producer(), move(stage));
        }
      } else {
        auto mma = tensor_cores.into(links.accumulators.producer());
        mma.start(next(work, 0));
        TILEPIPE_NO_UNROLL
        for (int k = 1; k < k_tiles; ++k) mma.add(next(work, k));
        mma.finish();
      }
    }
  }

  TILEPIPE_DEVICE static void narrow(typename Parts::Narrow role, Queue queue, Links& links) {
    if constexpr (Parts::kNarrows) {
      for (const Work work : work_of<C>(links.stealing, role, queue)) {
        TILEPIPE_NO_UNROLL
        for (int k = 0; k < work.k_tiles(); ++k) {
          narrow_scales<kTmemLanes, kCols>(Loop::acquire(links.ring.consumer(role), work, k),
                                           work.k(k));
          links.ready.signal();
        }
      }
    }
  }

  TILEPIPE_DEVICE static void promote(Rows& total, Math role, const Work& work, Links& links) {
    constexpr int kPiece = min_of(kCols, kCols > 128 ? 32 : 64);
    Promotion<typename Parts::Tiles::template Tile<2>, typename Parts::Tiles::template Tile<3>,
              Coord{kTmemLanes, kCols}, Coord{kWarpRows, kCols}>
        promotion;
    total = 0;
    TILEPIPE_NO_UNROLL
    for (int k = 0; k < work.k_tiles(); ++k) {
      auto stage = links.ring.consumer(role).acquire();
      promotion.load(stage.get_sfa_tile(), stage.get_sfb_tile(),
                     {row_warp(role.warp) * kWarpRows, 0}, work.k(k));
      stage.release();
      const auto partial = links.accumulators.consumer();
      TILEPIPE_UNROLL
      for (int col = 0; col < kCols; col += kPiece)
        promotion.add(total, 0, col, partial.template load_chunk<kPiece>(role.warpgroup(), col));
    }
  }

  // This warp's 16 rows of the work's sums.
  TILEPIPE_DEVICE static void sum(Rows& rows, Math role, const Work& work, Links& links) {
    if constexpr (Parts::kPromotes) {
      promote(rows, role, work, links);
    } else if constexpr (Parts::kUnpacks) {
      TensorMemoryUnpacker<typename Operands::Weights> unpacker(links.accumulators.spare_columns(),
                                                                role.warp, work.origin().col);
      TILEPIPE_NO_UNROLL
      for (int k = 0; k < work.k_tiles(); ++k) {
        unpacker.unpack(links.ring.consumer(role).acquire(), work.k(k));
        links.ready.signal();
      }
      links.accumulators.consumer().load_rows(rows, role.warp);
      unpacker.finish(rows);
    } else {
      links.accumulators.consumer().load_rows(rows, role.warp);
    }
  }

  TILEPIPE_DEVICE static void store(Math role, Queue queue, Links& links, const Params& p,
                                    Smem& smem) {
    Writer writer(p.d, smem.slabs, role.warp);
    for (const Work work : work_of<C>(links.stealing, role, queue)) {
      prefetch_steps<C, Math::kThreads>(p.epilogue, work, role.warp);
      typename Parts::Sums sums;
      sum(sums.chunks[0], role, work, links);
      if (links.split.add(sums, role.warp))
        writer.write(p.epilogue, sums.chunks[0], work.place(),
                     {row_warp(role.warp) * kWarpRows, 0});
    }
    writer.finish();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Operands::prefetch(p);
    Links links(smem);
    const auto team = wire_gemm<C, typename Parts::Team>(links.ring, links.accumulators,
                                                         links.ready, links.split, links.stealing);
    const Queue queue = Loop::queue(p, smem);
    team.run(
        [&](typename Parts::Load role) {
          load_work<C, Loop>(links.ring, links.stealing, role, queue, p);
        },
        [&](typename Parts::Issue role) { issue(role, queue, links); },
        [&](typename Parts::Narrow role) { narrow(role, queue, links); },
        [&](Math role) { store(role, queue, links, p, smem); });
  }
};

template <GemmConfig C, UnpackingConfig U, class Custom = NoStep>
using Sm100UnpackingGemm = Sm100Gemm<C, Custom, UnpackingOperands<C, U>>;
template <GemmConfig C, UnpackingConfig U, class Custom = NoStep>
using Sm100AffineGemm = Sm100Gemm<C, Custom, AffineOperands<C, U>>;

}  // namespace tilepipe::detail
