// The operands of the SM100 and SM120 GEMM kernels: 16-bit floats, or e4m3 and e2m1 with the scales
// that the tensor cores apply. fp4 travels as u8.
#pragma once

#include <tilepipe/ops/gemm/device/main_loop.h>
#include <tilepipe/pipeline/epilogue/epilogue.h>
#include <tilepipe/pipeline/load/detail/scale_source.h>
#include <tilepipe/pipeline/load/detail/spread_source.h>

namespace tilepipe::detail {

// A config's tiles, for the kernel and for the host.
struct BlackwellTiles {
  GemmConfig config;
  bool spreads_fp4;  // Whether fp4 takes a byte of shared memory for each element.

  // SM100 multiplies fp4 by fp8 only in that form.
  static constexpr BlackwellTiles of_sm100(const GemmConfig& c) {
    return {c, c.input != c.input_b};
  }
  static constexpr BlackwellTiles of_sm120(const GemmConfig& c) { return {c, false}; }

  constexpr bool spreads(DType type) const { return type == DType::kE2m1 && spreads_fp4; }
  // The elements in each column of a tile.
  constexpr int packing(DType type) const { return type == DType::kE2m1 && !spreads_fp4 ? 2 : 1; }
  constexpr Layout values(DType type, int rows) const {
    const int cols = config.tile_k() / packing(type);
    return k_major(size_of(type), rows, cols, min_of(cols * size_of(type), 128));
  }
  // A plain product has none, but its layouts must still be layouts.
  constexpr int scales_per_row() const {
    return config.scale_block > 0 ? config.tile_k() / config.scale_block : kScaleAtomCols;
  }
  constexpr Layout scales(int rows) const { return scale_factor_layout(rows, scales_per_row()); }
};

// The host fills this with plain handles, since it has the config only as a run-time value.
template <class Dense = GemmParams<>, class ScalesA = ScaleHandle<>, class ScalesB = ScaleHandle<>>
struct BlackwellParams : Dense {
  ScalesA a_scales;
  ScalesB b_scales;
  // TMA sees the scales of a batch as one matrix, in which each starts this many rows lower.
  int a_batch_rows;
  int b_batch_rows;
};

// See `KernelOperands`.
template <BlackwellTiles T> struct BlackwellOperands {
  // Named, since g++ 12 fails on a call as the argument of an alias template.
  static constexpr GemmConfig kConfig = T.config;
  static constexpr Layout kA = T.values(kConfig.input, kConfig.tile_m);
  static constexpr Layout kB = T.values(kConfig.input_b, kConfig.tile_n);
  static constexpr Layout kScalesA = T.scales(kConfig.tile_m);
  static constexpr Layout kScalesB = T.scales(kConfig.tile_n);
  static constexpr bool kScaled = kConfig.scale_block > 0;
  static constexpr bool kHalves = kConfig.halves();
  static constexpr bool kByTma = kConfig.tma_operands;
  static constexpr int kLoadThreads = kByTma && kConfig.tma_scales ? 1 : kWarpgroupThreads;

  template <DType Type> using Stored = Select<Type == DType::kE2m1, u8, FloatOf<Type>>;
  using Scale = Select<kConfig.scale_block == 16, ue4m3, ue8m0>;
  using A = SMemTile<Stored<kConfig.input>, kA>;
  using B = SMemTile<Stored<kConfig.input_b>, kB>;
  using Sfa = SMemTile<Scale, kScalesA>;
  using Sfb = SMemTile<Scale, kScalesB>;
  using Tiles = Select<kScaled, BlockScaledPayload<A, B, Sfa, Sfb>, OperandPayload<A, B>>;

  template <class Tile>
  using Values = Select<T.spreads_fp4 && kSame<typename Tile::Element, u8>,
                        Select<kByTma, TmaSpreadSource<Tile>, StridedSpreadSource<Tile>>,
                        Source<Tile, kByTma>>;
  template <class Tile>
  using Scales = Select<kConfig.tma_scales, TmaScales<Tile>, GatheredScales<Tile>>;
  template <class Sink>
  using Params = BlackwellParams<
      GemmParams<Values<A>, Select<kHalves, HalvesSource<Values<HalfOf<B>>>, Values<B>>, Sink>,
      Scales<Sfa>, Scales<Sfb>>;

  template <class Params> TILEPIPE_DEVICE static void prefetch(const Params& p) {
    if constexpr (kScaled) {
      tilepipe::prefetch(p.a, p.b, p.a_scales, p.b_scales, p.d);
    } else {
      tilepipe::prefetch(p.a, p.b, p.d);
    }
  }

  template <class Params, class Work>
  static constexpr auto boxes(const Params& p, const Work& work, Coord origin, int k) {
    constexpr int kPackingA = T.packing(kConfig.input);
    constexpr int kPackingB = T.packing(kConfig.input_b);
    const auto a = p.a.at(origin.row, quotient(k, kPackingA), work.a_batch());
    const auto b = p.b.at(origin.col, quotient(k, kPackingB), work.b_batch());
    if constexpr (!kScaled) {
      return bundle(a, b);
    } else if constexpr (const int block = quotient(k, kConfig.scale_block); kConfig.tma_scales) {
      return bundle(a, b, p.a_scales.at(work.a_batch() * p.a_batch_rows + origin.row, block),
                    p.b_scales.at(work.b_batch() * p.b_batch_rows + origin.col, block));
    } else {
      return bundle(a, b, p.a_scales.at(origin.row, block, work.a_batch()),
                    kHalves ? p.b_scales.halves_at(origin.col, p.schedule.n, block, work.b_batch())
                            : p.b_scales.at(origin.col, block, work.b_batch()));
    }
  }
};

// Takes one warp's 16 rows of a tile through the epilogue's steps and out to D. They are a
// `WarpgroupTile` of which this is warp 0, and start at `corner` of the block's tile.
template <GemmConfig C, class Custom, class Output, class Rows>
TILEPIPE_DEVICE void write_rows(Output& output, const EpilogueParams& steps, const Rows& rows,
                                OutputPlace place, Coord corner) {
  constexpr OutputForm kForm = C.halves() ? OutputForm::kHalves : OutputForm::kPlain;
  constexpr EpilogueConfig kSteps = C.epilogue;
  place.origin = place.origin + corner;
  output.write(apply_epilogue<kSteps, Custom>(steps, outputs_of<kForm>(rows, place, 0)));
}

}  // namespace tilepipe::detail
