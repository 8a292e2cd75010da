// Hopper's product with microscaled weights: `SwappedGemm`, with these operands and their MMA role.
#pragma once

#include <tilepipe/ops/gemm/sm90/swapped_kernel.h>
#include <tilepipe/ops/gemm/sm90/unpacking_config.h>
#include <tilepipe/pipeline/load/detail/scale_source.h>
#include <tilepipe/pipeline/sm90/micro_sources.h>
#include <tilepipe/pipeline/sm90/unpacking_mma.h>

namespace tilepipe::detail {

// The host fills this with plain handles, since it has the configs only as run-time values.
template <class Tokens = MatrixHandle, class Values = MatrixHandle, class D = MatrixHandle,
          class Scales = ScaleHandle<>, class MicroTokens = MicroMatrix<const u8>>
struct UnpackingParams : GemmParams<Tokens, Values, D> {
  Scales scales;
  MicroTokens micro_tokens;
  // Packed weights and TMA's scales have their matrices above each other, this many rows apart.
  int batch_rows;
};

// A TMA box is at least 16 bytes wide, so a stage's row-major scales come with their neighbours.
inline constexpr int kScaleWindowBytes = 16;

// The scales of stored weights, in a stage of `rows`.
constexpr Layout stage_scales_layout(UnpackingConfig u, int rows) {
  if (!u.tma_scales) return Layout::row_major(rows, kWeightStageCols / block_of(u.weights));
  return u.scale_windows ? Layout::row_major(rows, kScaleWindowBytes)
                         : stored_scales_layout(u.weights, rows);
}

template <GemmConfig C, UnpackingConfig U> struct UnpackingOperands {
  static_assert(
      C.swapped() && C.tile_k() == kWeightStageCols && C.cluster_m == 1,
      "Weights are unpacked with swapped operands, 128 columns a stage, and a cluster_m of 1.");
  static_assert(U.tma_tokens || C.cluster_n == 1, "Only TMA can multicast: use a cluster_n of 1.");
  static constexpr Multicast kShareTokens = C.cluster().along_n();
  static constexpr Layout kScales = stage_scales_layout(U, C.tile_n);
  static constexpr Layout kTokens = C.stored_layout(C.tile_m, false);
  static constexpr int kLoadThreads = U.only_tma() ? 1 : kWarpgroupThreads;
  static constexpr u32 kWeightTiles = tile_mask(1, 2);

  using Tokens = SMemTile<bf16, kTokens>;
  using Stored = StoredWeights<U.weights, C.tile_n, kScales>;
  using Scales = typename Stored::Scales;
  using Weights = Select<U.packed, PackedWeights<U.weights, C.tile_n>, Stored>;
  using Tiles = typename Weights::template PayloadWith<Tokens>;
  template <class Ring> using Mma = UnpackingMma<Ring, Weights, unpacked_operands(C)>;

  template <class Sink>
  using Params = UnpackingParams<
      Source<Tokens, U.tma_tokens, kShareTokens>,
      Select<U.packed, PackedSource<U.weights, C.tile_n>,
             Source<typename Stored::Values, U.tma_values>>,
      Sink,
      Select<U.tma_scales, Select<U.scale_windows, TmaScaleWindows<Scales>, TmaScales<Scales>>,
             GatheredScales<Scales>>,
      WideningSource<U.tokens, Tokens>>;

  template <class Params> TILEPIPE_DEVICE static void prefetch(const Params& p) {
    if constexpr (U.packed) {
      tilepipe::prefetch(p.a, p.b, p.d);
    } else {
      tilepipe::prefetch(p.a, p.b, p.scales, p.d);
    }
  }

  // Of the stage at column `k` of the tile at `origin`.
  template <class Params, class Work>
  static constexpr auto boxes(const Params& p, const Work& work, Coord origin, int k) {
    const auto tokens = tokens_at(p, origin.row, k, work.a_batch());
    const int stacked_row = work.b_batch() * p.batch_rows + origin.col;
    if constexpr (U.packed) {
      return bundle(tokens, p.b.at(stacked_row, k));
    } else {
      const auto values = p.b.at(origin.col, k / elements_per_byte(U.weights), work.b_batch());
      const int block = k / block_of(U.weights);
      if constexpr (U.tma_scales && !U.scale_windows) {
        return bundle(tokens, values, p.scales.at(stacked_row, block));
      } else {
        return bundle(tokens, values, p.scales.at(origin.col, block, work.b_batch()));
      }
    }
  }

 private:
  template <class Params>
  static constexpr auto tokens_at(const Params& p, int row, int k, int batch) {
    if constexpr (U.widens_tokens) {
      return p.micro_tokens.at(row, k, batch);
    } else {
      return p.a.at(row, k, batch);
    }
  }
};

template <GemmConfig C, UnpackingConfig U, class Custom = NoStep>
using UnpackingGemm = SwappedGemm<C, Custom, UnpackingOperands<C, U>>;

}  // namespace tilepipe::detail
