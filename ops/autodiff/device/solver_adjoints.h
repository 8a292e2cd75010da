// The adjoints of the Cholesky factorisation and of the solves; adjoints.h has the common rules.
//
// They take the forward call's result, so they serve the forms in place too. A matrix's gradient
// goes only to the triangle that was read. A solve's `d_x` is overwritten, and ends as what was
// added to `d_y`. They report a factor that cannot be inverted as the solves do.
#pragma once

#include <tilepipe/ops/tile/device/cholesky.h>
#include <tilepipe/ops/tile/device/reduce.h>
#include <tilepipe/runtime/isa/backward.h>

namespace tilepipe {
namespace detail {

// Row i of `a` times row j of `b`, from column `first` on.
template <class A, class B>
TILEPIPE_DEVICE ValueOf<A> dot_of_rows(A a, int i, B b, int j, int first, Site site) {
  ValueOf<A> sum = 0;
  for (int k = first; k < A::kCols; ++k)
    sum = isa::fma_rn(a(i, k, site).load(site), b(j, k, site).load(site), sum);
  return sum;
}

// Adds `term(row, col)` to each element on and below the diagonal.
template <int Threads, class Tile, class F>
TILEPIPE_DEVICE void add_to_lower(Tile tile, F term, Site site) {
  const auto add = [&](Coord at, ValueOf<Tile> before) {
    return at.col <= at.row ? isa::add_rn(before, term(at.row, at.col)) : before;
  };
  assign<Threads>(tile, add, site, tile);
}

// With g = T^-T * d_x, the gradient of y is g, and that of T is -g * x^T.
template <int Threads, bool Lower, class T, class X, class DX, class DT, class DY>
TILEPIPE_DEVICE TileStatus triangular_adjoint(T triangle, X x, DX d_x, DT d_triangle, DY d_y,
                                              Site site) {
  isa::require_backward();
  static_assert(LinearSystem<T, X, DX, DT, DY>::kChecked);
  static_assert(kSameShape<T, DT> && kSameShape<X, DX>, "A gradient has the shape of its tile.");
  const TileStatus status = solve_triangular<Threads, !Lower>(triangle.transposed(), d_x, site);
  tile_map<Threads>(d_y, d_y, d_x, TileSum{}, site);
  const auto term = [&](int i, int j) {
    return -dot_of_rows(d_x, Lower ? i : j, x, Lower ? j : i, 0, site);
  };
  add_to_lower<Threads>(as_lower<Lower>(d_triangle), term, site);
  return status;
}

}  // namespace detail

// For l * x = y, where `x` is the forward call's solution.
template <int Threads = kBlockDim, class L, class X, class DX, class DL, class DY>
TILEPIPE_DEVICE TileStatus tile_lower_solve_adjoint(const L& l, const X& x, const DX& d_x,
                                                    const DL& d_l, const DY& d_y,
                                                    Site site = Site::here()) {
  return detail::triangular_adjoint<Threads, true>(l, x, d_x, d_l, d_y, site);
}

// The same for u * x = y.
template <int Threads = kBlockDim, class U, class X, class DX, class DU, class DY>
TILEPIPE_DEVICE TileStatus tile_upper_solve_adjoint(const U& u, const X& x, const DX& d_x,
                                                    const DU& d_u, const DY& d_y,
                                                    Site site = Site::here()) {
  return detail::triangular_adjoint<Threads, false>(u, x, d_x, d_u, d_y, site);
}

// `scratch` is a shared tile like the factor.
template <int Threads = kBlockDim, bool Lower = true, class L, class DL, class DA, class Scratch>
TILEPIPE_DEVICE TileStatus tile_cholesky_adjoint(const L& factor, const DL& d_factor, const DA& d_a,
                                                 const Scratch& scratch,
                                                 FillMode<Lower> /*fill*/ = {},
                                                 Site site = Site::here()) {
  isa::require_backward();
  static_assert(detail::LinearSystem<L, DL, DA, Scratch>::kChecked);
  static_assert(
      detail::kSameShape<L, DL> && detail::kSameShape<L, DA> && detail::kSameShape<L, Scratch>,
      "The gradients and the scratch have the shape of the factor.");
  using T = detail::ValueOf<L>;
  // S = L^-T * P * L^-1, where P is the lower triangle of L^T * d_L with its diagonal halved.
  const auto u = detail::as_lower<!Lower>(factor);
  const auto d_u = detail::as_lower<!Lower>(d_factor);
  const auto p = [&](Coord at) -> T {
    if (at.col > at.row) return 0;
    const T sum = detail::dot_of_rows(u, at.row, d_u, at.col, at.row, site);
    return at.col == at.row ? isa::mul_rn(sum, T{0.5}) : sum;
  };
  tile_generate<Threads>(scratch, p, site);
  const TileStatus status = tile_upper_solve_inplace<Threads>(u, scratch, site);
  (void)tile_upper_solve_inplace<Threads>(u, scratch.transposed(), site);
  // An element off the diagonal stands for its mirror image too.
  const auto term = [&](int i, int j) {
    const T own = scratch(i, j, site).load(site);
    return i == j ? own : isa::add_rn(own, scratch(j, i, site).load(site));
  };
  detail::add_to_lower<Threads>(detail::as_lower<Lower>(d_a), term, site);
  return status;
}

// `scratch` is a shared tile like the factor.
template <int Threads = kBlockDim, bool Lower = true, class L, class X, class DX, class DL,
          class DY, class Scratch>
TILEPIPE_DEVICE TileStatus tile_cholesky_solve_adjoint(const L& factor, const X& x, const DX& d_x,
                                                       const DL& d_factor, const DY& d_y,
                                                       const Scratch& scratch,
                                                       FillMode<Lower> fill = {},
                                                       Site site = Site::here()) {
  isa::require_backward();
  static_assert(detail::LinearSystem<L, X, DX, DL, DY, Scratch>::kChecked);
  static_assert(
      detail::kSameShape<L, DL> && detail::kSameShape<L, Scratch> && detail::kSameShape<X, DX>,
      "A gradient has the shape of its tile, and the scratch that of the factor.");
  // With g = A^-1 * d_x, the gradient of y is g, and that of L is -(g * x^T + x * g^T) * L.
  const TileStatus status = tile_cholesky_solve_inplace<Threads>(factor, d_x, fill, site);
  tile_map<Threads>(d_y, d_y, d_x, TileSum{}, site);
  const auto symmetric = [&](Coord at) {
    return isa::add_rn(detail::dot_of_rows(d_x, at.row, x, at.col, 0, site),
                       detail::dot_of_rows(x, at.row, d_x, at.col, 0, site));
  };
  tile_generate<Threads>(scratch, symmetric, site);
  const auto u = detail::as_lower<!Lower>(factor);
  const auto term = [&](int i, int j) { return -detail::dot_of_rows(scratch, i, u, j, j, site); };
  detail::add_to_lower<Threads>(detail::as_lower<Lower>(d_factor), term, site);
  return status;
}

}  // namespace tilepipe
