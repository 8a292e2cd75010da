// The operands of the GEMM kernels: their tiles, their sources and each stage's boxes.
#pragma once

#include <tilepipe/ops/gemm/device/params.h>
#include <tilepipe/pipeline/sm90/dense_mma.h>
#include <tilepipe/pipeline/sm90/promoted_mma.h>

namespace tilepipe::detail {

template <class TileT, bool ByTma, bool Halves> struct ScalesOf {
  using Tile = TileT;

  static constexpr auto pick() {
    if constexpr (Halves) {
      return Identity<HalvesSource<ScaleSource<HalfOf<Tile>, ByTma>>>{};
    } else {
      return Identity<ScaleSource<Tile, ByTma>>{};
    }
  }
  using From = typename decltype(pick())::Type;
};

// Plain or block-scaled FP8. See `KernelOperands`.
template <GemmConfig C> struct GemmOperands {
  static_assert((C.tma_a() || C.share_a().blocks == 1) && (C.tma_b() || C.share_b().blocks == 1),
                "Only TMA can multicast: use a cluster of 1.");
  // Named, since g++ 12 fails on a call as the argument of an alias template.
  static constexpr Multicast kShareA = C.share_a();
  static constexpr Multicast kShareB = C.share_b();
  static constexpr bool kTmaA = C.tma_a();
  static constexpr bool kTmaB = C.tma_b();
  static constexpr Layout kA = C.stored_layout(C.held_m(), C.a_transposed);
  static constexpr Layout kB = C.stored_layout(C.held_n(), C.b_transposed);
  static constexpr Layout kSfa = C.sfa_layout();
  static constexpr Layout kSfb = C.sfb_layout();
  static constexpr bool kHalves = C.halves();
  static constexpr bool kHoldsHalves = C.holds_halves();
  static constexpr bool kScaled = C.scaled();
  static constexpr bool kSwapped = C.swapped();

  using A = OperandOf<SMemTile<ElementOf<C.input>, kA>, kTmaA, kShareA, C.a_transposed, false>;
  using B =
      OperandOf<SMemTile<ElementOf<C.input_b>, kB>, kTmaB, kShareB, C.b_transposed, kHoldsHalves>;
  using Sfa = ScalesOf<SMemTile<float, kSfa>, C.tma_scales, false>;
  using Sfb = ScalesOf<SMemTile<float, kSfb>, C.tma_scales, kHalves>;

  // The payload has the MMA's first operand first.
  template <class X, class Y> using First = typename Select<kSwapped, Y, X>::Tile;
  using Tiles =
      Select<kScaled,
             BlockScaledPayload<First<A, B>, First<B, A>, First<Sfa, Sfb>, First<Sfb, Sfa>>,
             OperandPayload<First<A, B>, First<B, A>>>;
  static constexpr u32 kWeightTiles = kSwapped ? tile_mask(0, 2) : tile_mask(1, 3);

  static constexpr int kLoadThreads = !C.tma_operands            ? kWarpgroupThreads
                                      : kScaled && !C.tma_scales ? kWarpThreads
                                                                 : 1;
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
  TILEPIPE_DEVICE static auto boxes(const Params& p, const Work& work, Coord origin, int k) {
    const Coord of_a = C.windows ? p.a_origin : Coord{};
    const Coord of_b = C.windows ? p.b_origin : Coord{};
    const Coord held = held_origin<C>(origin, p.schedule.n);
    const auto a = p.a.at(held.row - of_a.row, k - of_a.col, work.a_batch());
    const auto b = p.b.at(held.col - of_b.row, k - of_b.col, work.b_batch());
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
