// A payload is what one stage of a tile pipeline holds: a list of tile types.
//
//   using Operands = Payload<SMemTile<bf16, kATile>, SMemTile<bf16, kBTile>>;
//   auto [a, b] = stage.tiles();
#pragma once

#include <tilepipe/pipeline/smem.h>

namespace tilepipe {

// Values for a structured binding. NVRTC has no std::tuple, and a binding needs plain members.
// clang-format off
template <class... Ts> struct Bundle {
  static_assert(detail::kNever<Ts...>, "A payload has 1 to 6 tiles.");
};
template <class A> struct Bundle<A> { A first; };
template <class A, class B> struct Bundle<A, B> { A first; B second; };
template <class A, class B, class C> struct Bundle<A, B, C> { A first; B second; C third; };
template <class A, class B, class C, class D>
struct Bundle<A, B, C, D> { A first; B second; C third; D fourth; };
template <class A, class B, class C, class D, class E>
struct Bundle<A, B, C, D, E> { A first; B second; C third; D fourth; E fifth; };
template <class A, class B, class C, class D, class E, class F>
struct Bundle<A, B, C, D, E, F> { A first; B second; C third; D fourth; E fifth; F sixth; };
template <class A, class B, class C, class D, class E, class F, class G>
struct Bundle<A, B, C, D, E, F, G> { A first; B second; C third; D fourth; E fifth; F sixth; G last; };
// clang-format on

// A `Bundle` of copies of the values.
template <class... Ts> constexpr Bundle<Ts...> bundle(Ts... values) { return {values...}; }

namespace detail {

using tilepipe::bundle;

template <int I, class Bundled> constexpr auto& member(Bundled& all) {
  if constexpr (I == 0) return all.first;
  if constexpr (I == 1) return all.second;
  if constexpr (I == 2) return all.third;
  if constexpr (I == 3) return all.fourth;
  if constexpr (I == 4) return all.fifth;
  if constexpr (I == 5) return all.sixth;
  if constexpr (I == 6) return all.last;
}

template <class Tile, int N>
using ArrayOf = SMemTileArray<typename Tile::Element, Tile::kLayout, N>;

}  // namespace detail

// A set of a payload's tiles, by their indices.
template <class... Ints> constexpr u32 tile_mask(Ints... indices) {
  return (0U | ... | (1U << indices));
}

template <class... Tiles> struct Payload {
  static constexpr int kTiles = sizeof...(Tiles);
  // The first of them that the producer fills. A payload with room for a consumer's own says fewer.
  static constexpr int kLoaded = kTiles;
  // Whether an MMA role that takes scales finds them here, after A and B.
  static constexpr bool kHasScales = kTiles == 4;
  template <int I> using Tile = detail::TypeAt<I, Tiles...>;
  // One array to each tile and the barriers last, so that small things cost no padding to a large
  // tile's alignment.
  template <int N, class Barriers>
  using Storage =
      Bundle<typename detail::ArrayOf<Tiles, N>::Storage..., typename Barriers::Storage>;

  // The base of a pipeline of N stages, which so has these fields and types.
  template <int N> struct Arrays {
    Bundle<detail::ArrayOf<Tiles, N>...> all;

    constexpr explicit Arrays(detail::ArrayOf<Tiles, N>... each) : all{each...} {}
    constexpr auto arrays() const { return all; }
  };
};

// A and B, under the names of `TilePipeline`.
template <class A, class B> struct OperandPayload : Payload<A, B> {
  template <int N> struct Arrays {
    using ATile = A;
    using BTile = B;
    using ATileArray = detail::ArrayOf<A, N>;
    using BTileArray = detail::ArrayOf<B, N>;

    ATileArray a_tiles;
    BTileArray b_tiles;

    constexpr Arrays(ATileArray a, BTileArray b) : a_tiles(a), b_tiles(b) {}
    constexpr auto arrays() const { return detail::bundle(a_tiles, b_tiles); }
  };
};

// A, B and their scales, under the names of `BlockScaledTilePipeline`.
template <class A, class B, class SFA, class SFB>
struct BlockScaledPayload : Payload<A, B, SFA, SFB> {
  template <int N> struct Arrays : OperandPayload<A, B>::template Arrays<N> {
    using Operands = typename OperandPayload<A, B>::template Arrays<N>;
    using SFATile = SFA;
    using SFBTile = SFB;
    using SFATileArray = detail::ArrayOf<SFA, N>;
    using SFBTileArray = detail::ArrayOf<SFB, N>;

    SFATileArray sfa_tiles;
    SFBTileArray sfb_tiles;

    constexpr Arrays(detail::ArrayOf<A, N> a, detail::ArrayOf<B, N> b, SFATileArray sfa,
                     SFBTileArray sfb)
        : Operands(a, b), sfa_tiles(sfa), sfb_tiles(sfb) {}
    constexpr auto arrays() const {
      return detail::bundle(this->a_tiles, this->b_tiles, sfa_tiles, sfb_tiles);
    }
  };
};

}  // namespace tilepipe
