// Operations on each element of shared and register tiles, in any mix. The result comes first, and
// is rounded to its tile's type. Functions see f16, bf16 and tf32 elements as float.
//
//   tile_generate(a, [](Coord at) { return at.row == at.col ? 1.0F : 0.0F; });
//   tile_map(x, x, y, [](auto p, auto q) { return p * q; });
#pragma once

#include <tilepipe/ops/tile/device/tiles.h>

namespace tilepipe {
namespace detail {

// `write(i, at, read(i, at))` for each of this thread's elements. `Depth` reads go first, so that
// their latencies overlap. Register tiles need the whole count, which makes `i` a constant.
template <class Spread, int Depth, class Read, class Write>
TILEPIPE_DEVICE void transfer(Read read, Write write, Site site) {
  const int thread = tile_thread<Spread::kThreads>(site);
  const auto is_mine = [&](int i) {
    return (Spread::kCount % Depth == 0 || i < Spread::kCount) &&
           holds<Spread>(Spread::coord(thread, i));
  };
  TILEPIPE_NO_UNROLL
  for (int done = 0; done < Spread::kCount; done += Depth) {
    const int first = Depth == Spread::kCount ? 0 : done;
    decltype(read(0, Coord{})) values[Depth] = {};
    TILEPIPE_UNROLL
    for (int j = 0; j < Depth; ++j) {
      if (is_mine(first + j)) values[j] = read(first + j, Spread::coord(thread, first + j));
    }
    TILEPIPE_UNROLL
    for (int j = 0; j < Depth; ++j) {
      if (is_mine(first + j)) write(first + j, Spread::coord(thread, first + j), values[j]);
    }
  }
}

// The spread of the first register tile, or `Otherwise`.
template <class Otherwise, class... Tiles> struct SpreadAmong : Identity<Otherwise> {};
template <class Otherwise, class Tile, class... Rest>
struct SpreadAmong<Otherwise, Tile, Rest...> : SpreadAmong<Otherwise, Rest...> {};
template <class Otherwise, class T, class Spread, class... Rest>
struct SpreadAmong<Otherwise, SpreadTile<T, Spread>, Rest...> : Identity<Spread> {};

template <class Tile>
TILEPIPE_DEVICE Wide<ValueOf<Tile>> element_of(const Tile& tile, int i, Coord at, Site site) {
  if constexpr (kInRegisters<Tile>) {
    return cast_to<Wide<ValueOf<Tile>>>(tile.values[i]);
  } else {
    return cast_to<Wide<ValueOf<Tile>>>(tile(at.row, at.col, site).load(site));
  }
}

// Each element of `out` becomes `f(its coordinate, the inputs' elements there...)`.
template <int Threads, class Target, class F, class... In>
TILEPIPE_DEVICE void assign(Target& out, F f, Site site, const In&... in) {
  using Out = Bare<Target>;
  static_assert(AllTiles<Out, In...>::kChecked);
  static_assert((kSameShape<Out, In> && ...), "The tiles differ in shape: give them the same.");
  using Spread = typename SpreadAmong<Cyclic<Out::kRows, Out::kCols, Threads>, Out, In...>::Type;
  static_assert((kSame<Spread, typename SpreadAmong<Spread, In>::Type> && ...),
                "These register tiles are spread over the threads in different ways, as a product "
                "and a BlockTile are: tile_copy one to a shared tile first.");
  constexpr bool kRegisters = kInRegisters<Out> || (kInRegisters<In> || ...);
  transfer<Spread, kRegisters ? Spread::kCount : 1>(
      [&]([[maybe_unused]] int i, Coord at) {
        return cast_to<ValueOf<Out>>(f(at, element_of(in, i, at, site)...));
      },
      [&](int i, Coord at, ValueOf<Out> value) {
        if constexpr (kInRegisters<Out>) {
          out.values[i] = value;
        } else {
          out(at.row, at.col, site).store(value, site);
        }
      },
      site);
  if constexpr (kInShared<Out> || (kInShared<In> || ...)) tile_sync<Spread::kThreads>(site);
}

}  // namespace detail

// Each element becomes `f(its coordinate)`.
template <int Threads = kBlockDim, class Out, class F>
TILEPIPE_DEVICE void tile_generate(Out&& out, F f, Site site = Site::here()) {
  detail::assign<Threads>(out, f, site);
}

// Each element becomes `value`.
template <int Threads = kBlockDim, class Out, class T>
TILEPIPE_DEVICE void tile_fill(Out&& out, T value, Site site = Site::here()) {
  detail::assign<Threads>(out, [&](Coord) { return value; }, site);
}

// Each element becomes that of `in`, which has the same shape.
template <int Threads = kBlockDim, class Out, class In>
TILEPIPE_DEVICE void tile_copy(Out&& out, const In& in, Site site = Site::here()) {
  detail::assign<Threads>(out, [](Coord, auto x) { return x; }, site, in);
}

// Each element becomes `f(the element of in)`.
template <int Threads = kBlockDim, class Out, class In, class F>
TILEPIPE_DEVICE void tile_map(Out&& out, const In& in, F f, Site site = Site::here()) {
  detail::assign<Threads>(out, [&](Coord, auto x) { return f(x); }, site, in);
}

// Each element becomes `f(the element of a, the element of b)`.
template <int Threads = kBlockDim, class Out, class A, class B, class F>
  requires(!detail::kSame<F, Site>)
TILEPIPE_DEVICE void tile_map(Out&& out, const A& a, const B& b, F f, Site site = Site::here()) {
  detail::assign<Threads>(out, [&](Coord, auto x, auto y) { return f(x, y); }, site, a, b);
}

// Calls `f(coordinate, element)` once for each element, in one of the threads.
template <int Threads = kBlockDim, class Tile, class F>
TILEPIPE_DEVICE void tile_for_each(const Tile& tile, F f, Site site = Site::here()) {
  static_assert(detail::AllTiles<Tile>::kChecked);
  using Spread =
      typename detail::SpreadAmong<detail::Cyclic<Tile::kRows, Tile::kCols, Threads>, Tile>::Type;
  detail::transfer<Spread, detail::kInShared<Tile> ? 1 : Spread::kCount>(
      [&](int i, Coord at) { return detail::element_of(tile, i, at, site); },
      [&](int, Coord at, auto element) { f(at, element); }, site);
  if constexpr (detail::kInShared<Tile>) tile_sync<Threads>(site);
}

}  // namespace tilepipe
