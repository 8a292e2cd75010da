// Reductions of a tile. Their order is fixed by its shape and the block's size.
//
//   const float total = tile_reduce(a, TileSum{});   // Every thread gets it
//   tile_reduce_rows(largest, a, TileMax{});         // For columns, pass a.transposed()
//
// `combine` is any function of two values that does not care for their order. It sees f16, bf16
// and tf32 elements as float.
#pragma once

#include <tilepipe/ops/tile/device/elementwise.h>

namespace tilepipe {

// The `combine` of a sum.
struct TileSum {
  template <class T> TILEPIPE_DEVICE T operator()(T a, T b) const { return detail::sum_of(a, b); }
};
// In both, a NaN loses to a number.
struct TileMin {
  template <class T> TILEPIPE_DEVICE T operator()(T a, T b) const {
    return b < a || a != a ? b : a;  // NOLINT(misc-redundant-expression): the test for NaN.
  }
};
struct TileMax {
  template <class T> TILEPIPE_DEVICE T operator()(T a, T b) const {
    return b > a || a != a ? b : a;  // NOLINT(misc-redundant-expression): the test for NaN.
  }
};

namespace detail {

// A reduction of no elements or some, which spares `combine` an identity.
template <class T> struct Partial {
  T value = {};
  bool any = false;

  template <class F> TILEPIPE_DEVICE void add(T other, F combine) {
    value = any ? combine(value, other) : other;
    any = true;
  }
};

// Reduces what `offer(coordinate, element)` makes of a shared tile's elements. Each warp does it
// all, which takes no scratch and only the closing barrier.
template <int Threads, class T, class Tile, class F, class Offer>
TILEPIPE_DEVICE T reduce_offers(Tile tile, F combine, Offer offer, Site site) {
  constexpr int kLanes = Threads % kWarpThreads == 0 && sizeof(T) % 4 == 0 ? kWarpThreads : 1;
  const int lane = tile_thread<Threads>(site) % kLanes;
  Partial<T> own;
  for (int e = lane; e < Tile::kRows * Tile::kCols; e += kLanes) {
    const Coord at{e / Tile::kCols, e % Tile::kCols};
    if (const Partial<T> one = offer(at, element_of(tile, 0, at, site)); one.any)
      own.add(one.value, combine);
  }
  if constexpr (kLanes > 1) {
    TILEPIPE_UNROLL
    for (int step = 1; step < kLanes; step *= 2) {
      const T other = isa::shfl_wide(own.value, lane ^ step, site);
      if (isa::shfl(static_cast<int>(own.any), lane ^ step, site) != 0) own.add(other, combine);
    }
    own.value = isa::shfl_wide(own.value, 0, site);
  }
  tile_sync<Threads>(site);
  return own.value;
}

}  // namespace detail

// Of a shared tile.
template <int Threads = kBlockDim, class Tile, class F>
TILEPIPE_DEVICE auto tile_reduce(const Tile& tile, F combine, Site site = Site::here()) {
  static_assert(detail::AllTiles<Tile>::kChecked);
  static_assert(detail::kInShared<Tile>,
                "A register tile's reduction needs scratch: pass the view of a ReduceScratch.");
  using T = detail::Wide<detail::ValueOf<Tile>>;
  const auto each = [](Coord, T element) { return detail::Partial<T>{element, true}; };
  return detail::reduce_offers<Threads, T>(tile, combine, each, site);
}

// What the threads of a register tile exchange their results through.
template <class Tile>
struct ReduceScratch : TileStorage<detail::Wide<typename Tile::Element>, Tile::Spread::kThreads> {};

// Of a register tile.
template <class T, class Spread, class F, class Scratch>
  requires(!detail::kSame<Scratch, Site>)
TILEPIPE_DEVICE detail::Wide<T> tile_reduce(const SpreadTile<T, Spread>& tile, F combine,
                                            Scratch scratch, Site site = Site::here()) {
  static_assert(detail::AllShared<Scratch>::kChecked);
  static_assert(detail::kSame<typename Scratch::Element, detail::Wide<T>> &&
                    Scratch::kRows == Spread::kThreads && Scratch::kCols == 1,
                "This scratch is for another tile: declare it as ReduceScratch<this tile's type>.");
  const int thread = detail::tile_thread<Spread::kThreads>(site);
  detail::Partial<detail::Wide<T>> own;
  TILEPIPE_UNROLL
  for (int i = 0; i < Spread::kCount; ++i) {
    const Coord at = Spread::coord(thread, i);
    if (detail::holds<Spread>(at)) own.add(detail::element_of(tile, i, at, site), combine);
  }
  scratch(thread, 0, site).store(own.value, site);
  tile_sync<Spread::kThreads>(site);
  // In every spread, a thread that holds any element holds its first.
  const auto of_thread = [](Coord at, detail::Wide<T> result) {
    return decltype(own){result, detail::holds<Spread>(Spread::coord(at.row, 0))};
  };
  return detail::reduce_offers<Spread::kThreads, detail::Wide<T>>(scratch, combine, of_thread,
                                                                  site);
}

// Each row of a shared tile, from left to right, into one element of the column `out`.
template <int Threads = kBlockDim, class Out, class Tile, class F>
TILEPIPE_DEVICE void tile_reduce_rows(const Out& out, const Tile& tile, F combine,
                                      Site site = Site::here()) {
  static_assert(detail::AllShared<Out, Tile>::kChecked);
  static_assert(Out::kRows == Tile::kRows && Out::kCols == 1,
                "The result of reducing rows is one column, with as many rows as the tile.");
  const auto of_row = [&](Coord at) {
    auto result = detail::element_of(tile, 0, at, site);
    for (int col = 1; col < Tile::kCols; ++col)
      result = combine(result, detail::element_of(tile, 0, {at.row, col}, site));
    return result;
  };
  tile_generate<Threads>(out, of_row, site);
}

}  // namespace tilepipe
