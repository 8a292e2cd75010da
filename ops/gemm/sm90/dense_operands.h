// The operands of the GEMM kernels: their tiles, their sources and each stage's boxes.
#pragma once

#include <tilepipe/ops/gemm/device/params.h>
#include <tilepipe/pipeline/sm90/dense_mma.h>
#include <tilepipe/pipeline/sm90/promoted_mma.h>

namespace tilepipe::detail {

// Plain or block-scaled FP8. See `KernelOperands`.
template <GemmConfig C> struct GemmOperands {
  static_assert(C.tma_operands || C.cluster().peers() == 1,
                "Only TMA can multicast: use a cluster of 1.");
  // Named, since g++ 12 fails on a call as the argument of an alias template.
  static constexpr Multicast kShareA = C.cluster().along_n();
  static constexpr Multicast kShareB = C.cluster().along_m();
  static constexpr Multicast kAlone{};
  static constexpr Layout kA = C.stored_layout(C.tile_m, C.a_transposed);
  static constexpr Layout kB = C.stored_layout(C.tile_n, C.b_transposed);
  static constexpr Layout kSfa = C.sfa_layout();
  static constexpr Layout kSfb = C.sfb_layout();
  static constexpr bool kHalves = C.halves();
  static constexpr bool kScaled = C.scaled();
  static constexpr bool kSwapped = C.swapped();

  using A =
      OperandOf<SMemTile<ElementOf<C.input>, kA>, C.tma_operands, kShareA, C.a_transposed, false>;
  using B = OperandOf<SMemTile<ElementOf<C.input_b>, kB>, C.tma_operands, kShareB, C.b_transposed,
                      kHalves>;
  using Sfa = OperandOf<SMemTile<float, kSfa>, C.tma_scales, kAlone, false, false>;
  using Sfb = OperandOf<SMemTile<float, kSfb>, C.tma_scales, kAlone, false, kHalves>;

  // The payload has the MMA's first operand first.
  template <class X, class Y> using First = typename Select<kSwapped, Y, X>::Tile;
  using Tiles =
      Select<kScaled,
             BlockScaledPayload<First<A, B>, First<B, A>, First<Sfa, Sfb>, First<Sfb, Sfa>>,
             OperandPayload<First<A, B>, First<B, A>>>;
  static constexpr u32 kWeightTiles = kSwapped ? tile_mask(0, 2) : tile_mask(1, 3);

  static constexpr int kLoadThreads = C.tma_operands && (C.tma_scales || !kScaled) ? 1
                                      : kSwapped                                   ? kWarpThreads
                                                 : kWarpgroupThreads;
  template <class Ring> using Mma = Select<C.promoted(), PromotedMma<Ring>, DenseMma<Ring>>;

  template <class Sink>
  using Params =
      GemmParams<typename A::From, typename B::From, Sink, typename Sfa::From, typename Sfb::From>;

  template <class Params> TILEPIPE_DEVICE static void prefetch(const Params& p) {
    if constexpr (kScaled) {
      tilepipe::prefetch(p.a, p.b, p.sfa, p.sfb, p.d);
    } else {
      tilepipe::prefetch(p.a, p.b, p.d);
    }
  }

  // Of the stage at column `k` of the tile at `origin`.
  template <class Params, class Work>
  static constexpr auto boxes(const Params& p, const Work& work, Coord origin, int k) {
    const auto a = p.a.at(origin.row, k, work.a_batch());
    const auto b = p.b.at(origin.col, k, work.b_batch());
    if constexpr (kScaled) {
      const auto sfa = a_scales_at(p.sfa, origin.row, k, work.a_batch());
      const auto sfb = C.summing == Summing::kLineScales
                           ? a_scales_at(p.sfb, origin.col, k, work.b_batch())
                           : b_scales_at(p.sfb, origin.col, k, work.b_batch());
      if constexpr (kSwapped) {
        return bundle(b, a, sfb, sfa);
      } else {
        return bundle(a, b, sfa, sfb);
      }
    } else if constexpr (kSwapped) {
      return bundle(b, a);
    } else {
      return bundle(a, b);
    }
  }
};

}  // namespace tilepipe::detail
