// Substitution with a triangular shared tile of float or double. A right-hand side is N x 1 for a
// vector, or has a column for each system.
//
//   if (!tile_lower_solve(l, y, x).ok()) ...   // l * x = y
//
// The values of the other triangle are ignored. The built-in code's bits do not depend on the
// block's size.
#pragma once

#include <tilepipe/ops/tile/device/elementwise.h>
#include <tilepipe/runtime/isa/mathdx.h>

namespace tilepipe {

// What a solver found, which is the same in every thread. After a failure its result is
// unspecified.
struct [[nodiscard]] TileStatus {
  // As in LAPACK: 0, or the row, counted from 1, of the first pivot that will not do.
  int info = 0;

  constexpr bool ok() const { return info == 0; }
};

// Which triangle holds a matrix.
template <bool Lower> struct FillMode {};
inline constexpr FillMode<true> kFillLower;
inline constexpr FillMode<false> kFillUpper;

namespace detail {

template <class Square, class... Sides> struct LinearSystem : AllShared<Square, Sides...> {
  static_assert(kReal<ValueOf<Square>> && (kSame<ValueOf<Square>, ValueOf<Sides>> && ...),
                "A solver's tiles are all float or all double.");
  static_assert(Square::kRows == Square::kCols, "A solver's matrix must be square.");
  static_assert(((Sides::kRows == Square::kRows) && ...),
                "A right-hand side has as many rows as the matrix: a vector is N x 1.");
};

// The view in which the chosen triangle is the lower one.
template <bool Lower, class Tile> constexpr auto as_lower(const Tile& tile) {
  if constexpr (Lower) {
    return tile;
  } else {
    return tile.transposed();
  }
}

template <class Tile, class F>
TILEPIPE_DEVICE TileStatus check_diagonal(Tile tile, F is_good, Site site) {
  TileStatus status;
  for (int i = Tile::kRows - 1; i >= 0; --i) {
    if (!is_good(tile(i, i, site).load(site))) status.info = i + 1;
  }
  return status;
}

template <class Tile> TILEPIPE_DEVICE TileStatus check_invertible(Tile triangle, Site site) {
  return check_diagonal(triangle, [](auto pivot) { return pivot < 0 || pivot > 0; }, site);
}

// Step k takes solved row k out of all later rows, and finishes the next, so it needs one barrier.
template <int Threads, bool Lower, class Triangle, class X>
TILEPIPE_DEVICE void substitute(Triangle triangle, X x, Site site) {
  constexpr int kN = X::kRows;
  const auto row_of = [](int step) { return Lower ? step : kN - 1 - step; };
  const int thread = tile_thread<Threads>(site);
  for (int k = -1; k < kN - 1; ++k) {
    const int count = (k < 0 ? 1 : kN - 1 - k) * X::kCols;
    for (int e = thread; e < count; e += Threads) {
      const int row = row_of(k + 1 + e / X::kCols);
      const int col = e % X::kCols;
      auto value = x(row, col, site).load(site);
      if (k >= 0) {
        value = isa::fma_rn(-triangle(row, row_of(k), site).load(site),
                            x(row_of(k), col, site).load(site), value);
      }
      if (e < X::kCols) value = isa::div_rn(value, triangle(row, row, site).load(site));
      x(row, col, site).store(value, site);
    }
    tile_sync<Threads>(site);
  }
}

template <int Threads, class... Tiles>
inline constexpr bool kMathdxSolves =
    isa::detail::has_mathdx(isa::detail::kMathdxSolvers) && Threads % kWarpThreads == 0 &&
    ((kPlain<Tiles>.leading > 0) && ...);

template <int Function, int Threads, class Triangle, class X>
TILEPIPE_DEVICE void solve_with_mathdx(Triangle triangle, X x, Site site) {
  constexpr PlainMatrix kA = kPlain<Triangle>;
  constexpr PlainMatrix kX = kPlain<X>;
  isa::detail::call_mathdx<Function, Threads, X::kRows, X::kCols, kA.dtype, kA.row_major,
                           kA.leading, kX.dtype, kX.row_major, kX.leading>(triangle.ptr, x.ptr);
  tile_sync<Threads>(site);
}

template <int Threads, bool Lower, class Triangle, class X>
TILEPIPE_DEVICE TileStatus solve_triangular(const Triangle& triangle, const X& x, Site site) {
  static_assert(LinearSystem<Triangle, X>::kChecked);
  const TileStatus status = check_invertible(triangle, site);
  if constexpr (kMathdxSolves<Threads, Triangle, X>) {
    solve_with_mathdx<Lower ? isa::detail::kMathdxLowerSolve : isa::detail::kMathdxUpperSolve,
                      Threads>(triangle, x, site);
  } else {
    substitute<Threads, Lower>(triangle, x, site);
  }
  return status;
}

}  // namespace detail

// These fail at a diagonal element that is 0 or NaN. The forms in place replace y by x.
template <int Threads = kBlockDim, class L, class Y>
TILEPIPE_DEVICE TileStatus tile_lower_solve_inplace(const L& l, const Y& y,
                                                    Site site = Site::here()) {
  return detail::solve_triangular<Threads, true>(l, y, site);
}

// The same for u * x = y, with an upper triangle.
template <int Threads = kBlockDim, class U, class Y>
TILEPIPE_DEVICE TileStatus tile_upper_solve_inplace(const U& u, const Y& y,
                                                    Site site = Site::here()) {
  return detail::solve_triangular<Threads, false>(u, y, site);
}

// Solves l * x = y, leaving `y` as it is.
template <int Threads = kBlockDim, class L, class Y, class X>
TILEPIPE_DEVICE TileStatus tile_lower_solve(const L& l, const Y& y, const X& x,
                                            Site site = Site::here()) {
  static_assert(detail::LinearSystem<L, Y, X>::kChecked);
  tile_copy<Threads>(x, y, site);
  return tile_lower_solve_inplace<Threads>(l, x, site);
}

// Solves u * x = y, leaving `y` as it is.
template <int Threads = kBlockDim, class U, class Y, class X>
TILEPIPE_DEVICE TileStatus tile_upper_solve(const U& u, const Y& y, const X& x,
                                            Site site = Site::here()) {
  static_assert(detail::LinearSystem<U, Y, X>::kChecked);
  tile_copy<Threads>(x, y, site);
  return tile_upper_solve_inplace<Threads>(u, x, site);
}

}  // namespace tilepipe
