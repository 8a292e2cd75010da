// The tile pipeline of a 2:4 product. A stage holds A's kept values, B, and A's metadata.
//
//   using Pipe = SparseTilePipeline<bf16, bf16, Meta::Element, k_major<bf16>(128, 32, 64),
//                                   k_major<bf16>(256, 64), Meta::kLayout, 5, 5, 1>;
//   auto [values, b, meta] = stage.tiles();
#pragma once

#include <tilepipe/pipeline/sm90/metadata_tile.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {

// A's kept values, B and A's metadata, under the names of `SparseTilePipeline`.
template <class A, class B, class Meta> struct SparsePayload : Payload<A, B, Meta> {
  template <int N> struct Arrays : OperandPayload<A, B>::template Arrays<N> {
    using Operands = typename OperandPayload<A, B>::template Arrays<N>;
    using MetaTile = Meta;
    using MetaTileArray = detail::ArrayOf<Meta, N>;

    MetaTileArray meta_tiles;

    constexpr Arrays(detail::ArrayOf<A, N> a, detail::ArrayOf<B, N> b, MetaTileArray meta)
        : Operands(a, b), meta_tiles(meta) {}
    constexpr auto arrays() const {
      return detail::bundle(this->a_tiles, this->b_tiles, meta_tiles);
    }
  };
};

namespace detail {

template <class A, class B, class Meta, Layout LA, Layout LB, Layout LMeta> struct SparseOperands {
  using Type = SparsePayload<TensorView<SharedPtr<A>, LA>, TensorView<SharedPtr<B>, LB>,
                             TensorView<SharedPtr<Meta>, LMeta>>;
};

}  // namespace detail

// As `TilePipeline`, with a third tile. Take its type and its layout from a `MetadataSource`.
template <class a_type, class b_type, class meta_type, Layout a_tile_layout, Layout b_tile_layout,
          Layout meta_tile_layout, int num_pipeline_stages, int num_group_stages, int k_group_size>
using SparseTilePipeline = typename detail::CheckedPipeline<
    typename detail::SparseOperands<a_type, b_type, meta_type, a_tile_layout, b_tile_layout,
                                    meta_tile_layout>::Type,
    num_pipeline_stages, num_group_stages, k_group_size>::Type;

}  // namespace tilepipe
