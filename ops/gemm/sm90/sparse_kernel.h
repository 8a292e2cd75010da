// D = A * B^T with one operand 2:4. Only the operands are its own: the loops, the schedule, the
// split of K and the epilogues are those of the dense product.
//
//   using Kernel = SparseGemm<GemmConfig{.schedule = Schedule::kSwapped, .tile_m = 256,
//                                        .tile_n = 128, .stages = 5, .cluster_m = 1,
//                                        .cluster_n = 2, .output_slots = 1},
//                             MetadataWay::kPacked>;
#pragma once

#include <tilepipe/ops/gemm/sm90/sparse_config.h>
#include <tilepipe/ops/gemm/sm90/swapped_kernel.h>
#include <tilepipe/pipeline/sm90/sparse_mma.h>

namespace tilepipe {
namespace detail {

// Whichever of A and B is sparse, `a` is its values and `b` the dense operand: the MMA's order.
template <class Dense = GemmParams<>, class Meta = MetadataHandle<>> struct SparseParams : Dense {
  Meta meta;
};

template <GemmConfig C, MetadataWay Way> struct SparseGemmOperands {
  // Named, since g++ 12 fails on a call as the argument of an alias template.
  static constexpr OperandTiling kSparse = sparse_side(C);
  static constexpr OperandTiling kDense = dense_side(C);
  static constexpr Multicast kShareValues = kSparse.shared;
  static constexpr Multicast kShareDense = kDense.shared;
  static constexpr Layout kValuesLayout = values_layout(C);
  static constexpr Layout kDenseLayout = dense_layout(C);
  static constexpr SparseMmaOptions kOptions{C.swapped(), !C.promoted()};
  static constexpr bool kSwapped = C.swapped();

  using Element = ElementOf<kSparse.type>;
  using Values = OperandOf<SMemTile<Element, kValuesLayout>, C.tma_operands, kShareValues,
                           /*Transposed=*/false, /*Halves=*/false>;
  using Dense = OperandOf<SMemTile<ElementOf<kDense.type>, kDenseLayout>, C.tma_operands,
                          kShareDense, kDense.transposed, /*Halves=*/false>;
  using Meta = MetadataSource<Element, kSparse.rows, C.tile_k(), Way>;

  using Tiles = SparsePayload<typename Values::Tile, typename Dense::Tile, typename Meta::Tile>;
  static constexpr bool kZigzags = true;
  static constexpr u32 kWeightTiles = tile_mask(0, 2);
  static constexpr int kLoadThreads =
      C.tma_operands && Way != MetadataWay::kThreads ? 1 : kWarpgroupThreads;
  template <class Ring> using Mma = SparseMma<Ring, kOptions>;
  template <class Sink>
  using Params = SparseParams<GemmParams<typename Values::From, typename Dense::From, Sink>, Meta>;

  template <class Params> TILEPIPE_DEVICE static void prefetch(const Params& p) {
    tilepipe::prefetch(p.a, p.b, p.meta, p.d);
  }

  template <class Params, class Work>
  static constexpr auto boxes(const Params& p, const Work& /*work*/, Coord origin, int k) {
    const int sparse_row = kSwapped ? origin.col : origin.row;
    const int dense_row = kSwapped ? origin.row : origin.col;
    return bundle(p.a.at(sparse_row, k >> 1), p.b.at(dense_row, k), p.meta.at(sparse_row, k));
  }
};

}  // namespace detail

template <GemmConfig C, MetadataWay Way, class Custom = NoStep>
struct SparseGemm : SwappedGemm<C, Custom, detail::SparseGemmOperands<C, Way>> {};

}  // namespace tilepipe
