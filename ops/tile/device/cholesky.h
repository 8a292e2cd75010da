// The Cholesky factor of a shared tile of float or double, and solving with it.
//
//   const TileStatus status = tile_cholesky(a, l);           // l * l^T = a
//   if (status.ok()) (void)tile_cholesky_solve(l, y, x);     // a * x = y
//
// With `kFillUpper` the factor is u, and u^T * u = a. Only that triangle's values count, and the
// factor's other triangle becomes zero. The built-in code's bits do not depend on the block's size.
#pragma once

#include <tilepipe/ops/tile/device/triangular.h>

namespace tilepipe {
namespace detail {

template <class T> TILEPIPE_DEVICE bool is_positive_number(T value) {
  return value > 0 && value < static_cast<T>(bit_cast<float>(0x7f800000U));
}

// Up to 32 x 32 in one warp, with a row in each lane's registers and no block barrier. A panel of
// columns is finished with shuffles; the rest then reads it back, 16 bytes to a broadcast, which
// takes a quarter of the instructions that shuffles would.
template <class A, class L> TILEPIPE_DEVICE TileStatus factor_in_warp(A a, L l, Site site) {
  using T = ValueOf<L>;
  constexpr int kN = L::kRows;
  constexpr int kWidth = gcd(kN, 16 / sizeof(T));
  const int lane = isa::lane_index();
  Vector<T, kWidth> row[kN / kWidth] = {};
  TILEPIPE_UNROLL
  for (int p = 0; p < kN / kWidth; ++p) {
    if (lane < kN && p * kWidth <= lane) row[p] = load_run<kWidth>(a, lane, p * kWidth, site);
  }
  TileStatus status;
  TILEPIPE_UNROLL
  for (int p = 0; p < kN / kWidth; ++p) {
    Vector<T, kWidth>& panel = row[p];
    TILEPIPE_UNROLL
    for (int c = 0; c < kWidth; ++c) {
      const int k = p * kWidth + c;
      const T root = isa::sqrt_rn(isa::shfl_wide(panel[c], k, site));
      if (status.ok() && !is_positive_number(root)) status.info = k + 1;
      const T below = isa::mul_rn(panel[c], isa::div_rn(T{1}, root));
      panel[c] = lane > k ? below : lane == k ? root : 0;
      TILEPIPE_UNROLL
      for (int j = c + 1; j < kWidth; ++j)
        panel[j] = isa::fma_rn(-below, isa::shfl_wide(below, k + j - c, site), panel[j]);
    }
    if (lane < kN) store_run(l, lane, p * kWidth, panel, site);
    isa::sync_warp(site);
    TILEPIPE_UNROLL
    for (int j = (p + 1) * kWidth; j < kN; ++j) {
      const Vector<T, kWidth> other = load_run<kWidth>(l, j, p * kWidth, site);
      T& element = row[j / kWidth][j % kWidth];
      TILEPIPE_UNROLL
      for (int c = 0; c < kWidth; ++c) element = isa::fma_rn(-panel[c], other[c], element);
    }
  }
  return status;
}

// Any size, a column at a time. Each thread works out the pivot for itself, so that a column takes
// one barrier.
template <int Threads, class A, class L> TILEPIPE_DEVICE void factor_in_block(A a, L l, Site site) {
  using T = ValueOf<L>;
  constexpr int kN = L::kRows;
  constexpr int kWidth = 16 / sizeof(T);
  const auto remainder = [&](int i, int k) {
    T value = a(i, k, site).load(site);
    int j = 0;
    for (; j + kWidth <= k; j += kWidth) {
      const Vector<T, kWidth> own = load_run<kWidth>(l, i, j, site);
      const Vector<T, kWidth> other = load_run<kWidth>(l, k, j, site);
      TILEPIPE_UNROLL
      for (int c = 0; c < kWidth; ++c) value = isa::fma_rn(-own[c], other[c], value);
    }
    for (; j < k; ++j)
      value = isa::fma_rn(-l(i, j, site).load(site), l(k, j, site).load(site), value);
    return value;
  };
  const int thread = tile_thread<Threads>(site);
  for (int k = 0; k < kN; ++k) {
    const T root = thread < kN ? isa::sqrt_rn(remainder(k, k)) : 1;
    const T inverse = isa::div_rn(T{1}, root);
    for (int i = thread; i < kN; i += Threads) {
      if (i != k) l(i, k, site).store(i > k ? isa::mul_rn(remainder(i, k), inverse) : 0, site);
    }
    tile_sync<Threads>(site);
    // Only now, since in place the other threads were still reading this element.
    if (thread == 0) l(k, k, site).store(root, site);
  }
}

template <int Threads, class A, class L>
TILEPIPE_DEVICE void factor_with_mathdx(A a, L l, Site site) {
  using T = ValueOf<L>;
  constexpr PlainMatrix kL = kPlain<L>;
  if (a.ptr.address != l.ptr.address) tile_copy<Threads>(l, a, site);
  int info = 0;
  isa::detail::call_mathdx<isa::detail::kMathdxCholesky, Threads, L::kRows, kL.dtype, kL.row_major,
                           kL.leading>(l.ptr, &info);
  tile_sync<Threads>(site);
  // Not every thread is told of a failure, so the diagonal passes it on.
  if (info > 0 && info <= L::kRows) l(info - 1, info - 1, site).store(T{0}, site);
  for (int e = tile_thread<Threads>(site); e < L::kRows * L::kCols; e += Threads) {
    if (e % L::kCols > e / L::kCols) l(e / L::kCols, e % L::kCols, site).store(T{0}, site);
  }
}

template <int Threads, class A, class L> TILEPIPE_DEVICE TileStatus factor(A a, L l, Site site) {
  using T = ValueOf<L>;
  constexpr int kRegisters = L::kRows * static_cast<int>(sizeof(T)) / 4 + 32;
  if constexpr (kMathdxSolves<Threads, L>) {
    factor_with_mathdx<Threads>(a, l, site);
  } else if constexpr (Threads < kWarpThreads || L::kRows > kWarpThreads ||
                       kRegisters > BlockShape{Threads}.launch_registers()) {
    factor_in_block<Threads>(a, l, site);
  } else if (tile_thread<Threads>(site) < kWarpThreads) {
    const TileStatus status = factor_in_warp(a, l, site);
    if (Threads == kWarpThreads) return status;
  }
  tile_sync<Threads>(site);
  const TileStatus status =
      check_diagonal(l, [](T root) { return is_positive_number(root); }, site);
  tile_sync<Threads>(site);
  return status;
}

}  // namespace detail

// Fails at the first leading minor that is not positive definite, or not finite.
template <int Threads = kBlockDim, bool Lower = true, class A, class L>
TILEPIPE_DEVICE TileStatus tile_cholesky(const A& a, const L& l, FillMode<Lower> /*fill*/ = {},
                                         Site site = Site::here()) {
  static_assert(detail::LinearSystem<A, L>::kChecked);
  static_assert(detail::kSameShape<A, L>, "The factor has the shape of the matrix.");
  return detail::factor<Threads>(detail::as_lower<Lower>(a), detail::as_lower<Lower>(l), site);
}

// The same, and the factor replaces `a`.
template <int Threads = kBlockDim, bool Lower = true, class A>
TILEPIPE_DEVICE TileStatus tile_cholesky_inplace(const A& a, FillMode<Lower> fill = {},
                                                 Site site = Site::here()) {
  return tile_cholesky<Threads>(a, a, fill, site);
}

// Fails at an element of the factor's diagonal that is 0 or NaN. Replaces y by x.
template <int Threads = kBlockDim, bool Lower = true, class L, class Y>
TILEPIPE_DEVICE TileStatus tile_cholesky_solve_inplace(const L& factor, const Y& y,
                                                       FillMode<Lower> /*fill*/ = {},
                                                       Site site = Site::here()) {
  static_assert(detail::LinearSystem<L, Y>::kChecked);
  auto l = detail::as_lower<Lower>(factor);
  const TileStatus status = detail::check_invertible(l, site);
  if constexpr (detail::kMathdxSolves<Threads, decltype(l), Y>) {
    detail::solve_with_mathdx<isa::detail::kMathdxCholeskySolve, Threads>(l, y, site);
  } else {
    detail::substitute<Threads, true>(l, y, site);
    detail::substitute<Threads, false>(l.transposed(), y, site);
  }
  return status;
}

// The same into `x`, leaving `y` as it is.
template <int Threads = kBlockDim, bool Lower = true, class L, class Y, class X>
TILEPIPE_DEVICE TileStatus tile_cholesky_solve(const L& factor, const Y& y, const X& x,
                                               FillMode<Lower> fill = {},
                                               Site site = Site::here()) {
  static_assert(detail::LinearSystem<L, Y, X>::kChecked);
  tile_copy<Threads>(x, y, site);
  return tile_cholesky_solve_inplace<Threads>(factor, x, fill, site);
}

}  // namespace tilepipe
