// The adjoints of the tile operations, for the adjoint kernel that you write beside a kernel.
//
//   tile_store_adjoint(p.y, d_out);               // Forward: load a and b, multiply, store
//   tile_matmul_adjoint(a, b, d_out, d_a, d_b);   // Backward: the same steps in reverse
//   tile_load_adjoint(p.a, d_a);
//
// Each takes the forward call's values, then the gradient of its result, and then the gradients of
// its inputs, which it adds to: fill those with zeros first. None uses an atomic, so they repeat
// bit for bit. A kernel that calls one compiles only with `enable_backward` on.
#pragma once

#include <tilepipe/ops/autodiff/device/solver_adjoints.h>
#include <tilepipe/ops/autodiff/device/variable.h>
#include <tilepipe/ops/tile/device/operations.h>
#include <tilepipe/runtime/isa/backward.h>

namespace tilepipe {

// No other block may touch those elements of the gradient. Where blocks load the same ones, give
// each a slot of its own, or pass `d_tile` to an accumulator with `tile_for_each`.
template <int Threads = kBlockDim, class T, class G, class Tile>
TILEPIPE_DEVICE void tile_load_adjoint(const GlobalVariable<T, G>& from, const Tile& d_tile,
                                       Coord origin = {}, int batch = 0, Site site = Site::here()) {
  isa::require_backward();
  tile_add_to<Threads>(from.gradient, d_tile, origin, batch, site);
}

// A backward pass starts here, so this one sets `d_tile` instead of adding to it.
template <int Threads = kBlockDim, class T, class G, class Tile>
TILEPIPE_DEVICE void tile_store_adjoint(const GlobalVariable<T, G>& to, Tile&& d_tile,
                                        Coord origin = {}, int batch = 0,
                                        Site site = Site::here()) {
  isa::require_backward();
  tile_load<Threads>(d_tile, to.gradient, origin, batch, site);
}

// Adds `d_out` to `d_in`.
template <int Threads = kBlockDim, class DOut, class DIn>
TILEPIPE_DEVICE void tile_copy_adjoint(const DOut& d_out, DIn&& d_in, Site site = Site::here()) {
  isa::require_backward();
  tile_map<Threads>(d_in, d_in, d_out, TileSum{}, site);
}

// `slope(x)` is the derivative of the mapped function.
template <int Threads = kBlockDim, class In, class F, class DOut, class DIn>
TILEPIPE_DEVICE void tile_map_adjoint(const In& in, F slope, const DOut& d_out, DIn&& d_in,
                                      Site site = Site::here()) {
  isa::require_backward();
  const auto chain = [&](Coord, auto x, auto d_y, auto d_x) { return d_x + slope(x) * d_y; };
  detail::assign<Threads>(d_in, chain, site, in, d_out, d_in);
}

// For one input of a map of two: `slope(x, y)` is the derivative by that one.
template <int Threads = kBlockDim, class A, class B, class F, class DOut, class DIn>
  requires(!detail::kSame<detail::Bare<DIn>, Site>)
TILEPIPE_DEVICE void tile_map_adjoint(const A& a, const B& b, F slope, const DOut& d_out,
                                      DIn&& d_in, Site site = Site::here()) {
  isa::require_backward();
  const auto chain = [&](Coord, auto x, auto y, auto d_z, auto d) { return d + slope(x, y) * d_z; };
  detail::assign<Threads>(d_in, chain, site, a, b, d_out, d_in);
}

namespace detail {

template <class F, class Tile> struct KnownReduction {
  static constexpr bool kSums = kSame<F, TileSum>;
  static_assert(kSums || kSame<F, TileMin> || kSame<F, TileMax>,
                "Only TileSum, TileMin and TileMax have an adjoint: write this one with tile_map.");
  static_assert(
      kSums || kInShared<Tile>,
      "The adjoint of a minimum or a maximum takes a shared tile: tile_copy to one first.");
};

}  // namespace detail

// Elements that tie for a minimum or a maximum share its gradient evenly.
template <int Threads = kBlockDim, class Tile, class F, class T, class DTile>
TILEPIPE_DEVICE void tile_reduce_adjoint(const Tile& tile, F /*combine*/, T result,
                                         typename detail::Identity<T>::Type d_result,
                                         DTile&& d_tile, Site site = Site::here()) {
  isa::require_backward();
  if constexpr (detail::KnownReduction<F, Tile>::kSums) {
    tile_map<Threads>(d_tile, d_tile, [&](T d) { return detail::sum_of(d, d_result); }, site);
  } else {
    const auto is_tie = [&](Coord, T x) { return detail::Partial<int>{x == result ? 1 : 0, true}; };
    const int ties = detail::reduce_offers<Threads, int>(tile, TileSum{}, is_tie, site);
    const T share = isa::div_rn(d_result, static_cast<T>(ties));
    const auto add = [&](T d, T x) { return x == result ? isa::add_rn(d, share) : d; };
    tile_map<Threads>(d_tile, d_tile, tile, add, site);
  }
}

// The gradients are shared tiles.
template <int Threads = kBlockDim, class Out, class Tile, class F, class DOut, class DTile>
TILEPIPE_DEVICE void tile_reduce_rows_adjoint(const Out& out, const Tile& tile, F /*combine*/,
                                              const DOut& d_out, const DTile& d_tile,
                                              Site site = Site::here()) {
  isa::require_backward();
  static_assert(detail::AllShared<Out, Tile, DOut, DTile>::kChecked);
  static_assert(detail::kSameShape<Out, DOut> && detail::kSameShape<Tile, DTile>,
                "A gradient has the shape of its tile.");
  using T = detail::Wide<detail::ValueOf<DTile>>;
  const auto add = [&](Coord at, T d) {
    const T d_row = detail::element_of(d_out, 0, {at.row, 0}, site);
    if constexpr (detail::KnownReduction<F, Tile>::kSums) {
      return detail::sum_of(d, d_row);
    } else {
      const auto extreme = detail::element_of(out, 0, {at.row, 0}, site);
      if (detail::element_of(tile, 0, at, site) != extreme) return d;
      int ties = 0;
      for (int col = 0; col < Tile::kCols; ++col)
        ties += detail::element_of(tile, 0, {at.row, col}, site) == extreme ? 1 : 0;
      return isa::add_rn(d, isa::div_rn(d_row, static_cast<T>(ties)));
    }
  };
  detail::assign<Threads>(d_tile, add, site, d_tile);
}

// `d_out` is then scaled by `beta`, which makes it the gradient of what `out` held before. For a
// product that was returned in registers, copy its gradient to a shared tile.
template <int Threads = kBlockDim, class A, class B, class DOut, class DA, class DB>
TILEPIPE_DEVICE void tile_matmul_adjoint(const A& a, const B& b, const DOut& d_out, const DA& d_a,
                                         const DB& d_b, double alpha = 1, double beta = 1,
                                         Site site = Site::here()) {
  isa::require_backward();
  static_assert(detail::AllShared<A, B, DOut, DA, DB>::kChecked);
  static_assert(detail::kSameShape<A, DA> && detail::kSameShape<B, DB>,
                "A gradient has the shape of its tile.");
  tile_matmul<Threads>(d_out, b.transposed(), d_a, alpha, 1, site);
  tile_matmul<Threads>(a.transposed(), d_out, d_b, alpha, 1, site);
  if (beta == 1) return;
  const auto scaled = [&](auto d) { return isa::mul_rn(d, static_cast<decltype(d)>(beta)); };
  tile_map<Threads>(d_out, d_out, scaled, site);
}

// These work in place, as the transforms do: the gradient of the result becomes that of the input.
// A complex gradient holds the derivatives by the real and by the imaginary part.
template <class Tile, class Scratch>
TILEPIPE_DEVICE void tile_fft_adjoint(Tile& d_tile, Scratch scratch, Site site = Site::here()) {
  isa::require_backward();
  tile_ifft(d_tile, scratch, site);
}

// The same for `tile_ifft`.
template <class Tile, class Scratch>
TILEPIPE_DEVICE void tile_ifft_adjoint(Tile& d_tile, Scratch scratch, Site site = Site::here()) {
  isa::require_backward();
  tile_fft(d_tile, scratch, site);
}

}  // namespace tilepipe
