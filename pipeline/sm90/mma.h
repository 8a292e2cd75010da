// Tensor-core products of whole tiles. The instruction and its descriptors come from the tiles'
// types, so they cannot disagree with what TMA wrote.
//
//   mma_fence(accumulator);
//   mma_async(accumulator, a, b, /*accumulate=*/k > 0);  // (+)= a[64, K] * b[N, K]^T
//   mma_commit();
//   mma_wait<0>(accumulator);
//
// A whole warpgroup makes each call. For 16-bit types either tile may be a `transposed()` view.
// `a` may be a `RegisterTile` of 16 or 8 bits, of which each warp has its own 16 rows.
#pragma once

#include <tilepipe/pipeline/mma_operand.h>
#include <tilepipe/pipeline/registers/register_tile.h>
#include <tilepipe/runtime/isa/wgmma.h>

namespace tilepipe {

// Comes before the first MMA on a register tile, and again after any other use of it.
template <class T, int N>
TILEPIPE_DEVICE void mma_fence(RegisterTile<T, N>& tile, Site site = Site::here()) {
  isa::wgmma_fence(tile.registers, site);
}
template <class T, int N, class U, int M>
TILEPIPE_DEVICE void mma_fence(RegisterTile<T, N>& first, RegisterTile<U, M>& second,
                               Site site = Site::here()) {
  isa::wgmma_fence_also(first.registers);
  isa::wgmma_fence(second.registers, site);
}

// What the tensor cores sum products of T in.
template <class T> using SumOf = detail::Select<is_float(kDTypeOf<T>), float, i32>;

// a * b^T, in order along K, added to the accumulator if `accumulate` and else replacing it.
template <class Sum, int N, class ATile, class BTile>
TILEPIPE_DEVICE void mma_async(RegisterTile<Sum, N>& accumulator, const ATile& a_tile,
                               const BTile& b_tile, bool accumulate, Site site = Site::here()) {
  auto a = mma_operand(a_tile);
  auto b = mma_operand(b_tile);
  using A = decltype(a);
  using B = decltype(b);
  static_assert(
      A::kRows == kWarpgroupRows && B::kRows == N && A::kDepth == B::kDepth,
      "The tile does not fit its MMA: A is 64 x K and B is N x K, for N columns of sums.");
  constexpr isa::MmaOp kOp = detail::mma_op<typename A::Element, typename B::Element, N>(
      A::kGeometry.transposed, B::kGeometry.transposed);
  TILEPIPE_UNROLL
  for (int k = 0; k < A::kDepth; k += kOp.k) {
    isa::wgmma<kOp>(accumulator.registers, a.at_depth(k), b.at_depth(k), accumulate || k > 0, 0,
                    site);
  }
}

// The same with A in registers.
template <class Sum, int N, class T, int K, class BTile>
TILEPIPE_DEVICE void mma_async(RegisterTile<Sum, N>& accumulator, const RegisterTile<T, K>& a,
                               const BTile& b_tile, bool accumulate, Site site = Site::here()) {
  auto b = mma_operand(b_tile);
  using B = decltype(b);
  static_assert(sizeof(T) <= 2 && B::kRows == N && B::kDepth == K,
                "The tile does not fit its MMA: A is 64 x K of 16 or 8 bits and B is N x K, for N "
                "columns of sums.");
  constexpr isa::MmaOp kOp =
      detail::mma_op<T, typename B::Element, N>(false, B::kGeometry.transposed);
  TILEPIPE_UNROLL
  for (int k = 0; k < K; k += kOp.k) {
    isa::wgmma<kOp>(accumulator.registers, a.registers, k / kOp.k * 4, b.at_depth(k),
                    accumulate || k > 0, 0, site);
  }
}

// Closes a group of MMAs.
TILEPIPE_DEVICE void mma_commit(Site site = Site::here()) { isa::wgmma_commit(site); }

// The fence, the product and the commit in one. Keep both operands until the `mma_wait`.
template <class Sum, int N, class ATile, class BTile>
TILEPIPE_DEVICE void mma_start(RegisterTile<Sum, N>& accumulator, const ATile& a, const BTile& b,
                               bool accumulate, Site site = Site::here()) {
  static_assert(
      !requires { a.registers; },
      "The MMA reads A's registers until its wait: pass a variable that is not const.");
  mma_fence(accumulator, site);
  mma_async(accumulator, a, b, accumulate, site);
  mma_commit(site);
}
template <class Sum, int N, class T, int K, class BTile>
TILEPIPE_DEVICE void mma_start(RegisterTile<Sum, N>& accumulator, RegisterTile<T, K>& a,
                               const BTile& b, bool accumulate, Site site = Site::here()) {
  mma_fence(accumulator, a, site);
  mma_async(accumulator, a, b, accumulate, site);
  mma_commit(site);
}

// Waits until all but `Pending` groups have finished. Name the tile that you are about to read.
template <int Pending> TILEPIPE_DEVICE void mma_wait(Site site = Site::here()) {
  isa::wgmma_wait<Pending>(site);
}
template <int Pending, class Sum, int N>
TILEPIPE_DEVICE void mma_wait(RegisterTile<Sum, N>& result, Site site = Site::here()) {
  isa::wgmma_wait<Pending>(result.registers, site);
}
template <int Pending, class T, int N, class U, int M>
TILEPIPE_DEVICE void mma_wait(RegisterTile<T, N>& first, RegisterTile<U, M>& second,
                              Site site = Site::here()) {
  mma_wait<Pending>(first, site);
  isa::pin(second.registers);
}

}  // namespace tilepipe
