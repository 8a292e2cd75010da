// Hopper's product with INT4, int8 or FP8 weights: `SwappedGemm`, with these operands.
#pragma once

#include <tilepipe/ops/gemm/sm90/swapped_kernel.h>
#include <tilepipe/ops/gemm/sm90/unpacking_config.h>
#include <tilepipe/pipeline/sm90/affine_weights.h>
#include <tilepipe/pipeline/sm90/unpacking_mma.h>

namespace tilepipe::detail {

// `sfb` holds the scales and `sfa` the zero points, both transposed unless the blocks are square.
template <GemmConfig C, UnpackingConfig U> struct AffineOperands {
  static constexpr AffineScheme kScheme = U.affine;
  static constexpr Multicast kShareTokens = C.cluster().along_n();
  static constexpr Layout kTokens = C.stored_layout(C.tile_m, false);
  static constexpr int kLoadThreads = U.only_tma() ? 1 : kWarpgroupThreads;

  using Tokens = SMemTile<FloatOf<C.input>, kTokens>;
  using Weights = AffineWeights<kScheme, FloatOf<C.input>, C.tile_n>;
  using Tiles = typename Weights::template PayloadWith<Tokens>;
  static constexpr u32 kWeightTiles = tile_mask(1, 2, 3);
  template <class Ring> using Mma = UnpackingMma<Ring, Weights, unpacked_operands(C)>;

  template <class Sink>
  using Params = GemmParams<Source<Tokens, U.tma_tokens, kShareTokens>,
                            Source<typename Weights::Values, U.tma_values>, Sink,
                            Source<typename Weights::Zeros, U.tma_scales && kScheme.zero_points>,
                            Source<typename Weights::Scales, U.tma_scales && kScheme.scaled>>;

  template <class Params> TILEPIPE_DEVICE static void prefetch(const Params& p) {
    tilepipe::prefetch(p.a, p.b, p.sfb, p.sfa, p.d);
  }

  // Of the stage at column `k` of the tile at `origin`.
  template <class Params, class Work>
  static constexpr auto boxes(const Params& p, const Work& work, Coord origin, int k) {
    const auto tokens = p.a.at(origin.row, k, work.a_batch());
    const auto values = p.b.at(origin.col, k / kScheme.packing(), work.b_batch());
    const int group = kScheme.group == 0 ? 0 : k / max_of(kScheme.group, 1);
    const Coord at =
        kScheme.square ? Coord{origin.col / kScaleBlock, group & -4} : Coord{group, origin.col};
    if constexpr (kScheme.zero_points) {
      return bundle(tokens, values, p.sfb.at(at.row, at.col, work.b_batch()),
                    p.sfa.at(at.row, at.col, work.b_batch()));
    } else if constexpr (kScheme.scaled) {
      return bundle(tokens, values, p.sfb.at(at.row, at.col, work.b_batch()));
    } else {
      return bundle(tokens, values);
    }
  }
};

template <GemmConfig C, UnpackingConfig U, class Custom = NoStep>
using AffineGemm = SwappedGemm<C, Custom, AffineOperands<C, U>>;

}  // namespace tilepipe::detail
