// Tensor-core products of whole tiles. The instruction and its descriptors come from the tiles'
// types, so they cannot disagree with what TMA wrote.
//
//   mma_fence(accumulator);
//   mma_async(accumulator, a, b, /*accumulate=*/k > 0);  // (+)= a[64, K] * b[N, K]^T
//   mma_commit();
//   mma_wait<0>(accumulator);
//
// A whole warpgroup makes each call. For 16-bit types either tile may be a `transposed()` view,
// and `a` may be a `RegisterTile`.
#pragma once

#include <tilepipe/pipeline/mma_operand.h>
#include <tilepipe/pipeline/register_tile.h>
#include <tilepipe/runtime/isa/wgmma.h>

namespace tilepipe {
namespace detail {

template <class A, class B, int N> constexpr isa::MmaOp mma_op(bool transpose_a, bool transpose_b) {
  constexpr bool kFloats = is_float(kDTypeOf<A>);
  static_assert(sizeof(A) == 1 ? sizeof(B) == 1 && kFloats == is_float(kDTypeOf<B>)
                               : kFloats && kDTypeOf<A> != DType::kF32 && kSame<A, B>,
                "The tiles do not fit an MMA: use bf16, f16 or tf32 for both, fp8 for both, or "
                "8-bit integers for both.");
  static_assert(N <= 256, "The tile does not fit its MMA: an accumulator has at most 256 columns.");
  return {.d = kFloats ? DType::kF32 : DType::kI32,
          .a = kDTypeOf<A>,
          .b = kDTypeOf<B>,
          .n = N,
          .k = 32 / static_cast<int>(sizeof(A)),
          .transpose_a = transpose_a,
          .transpose_b = transpose_b};
}

}  // namespace detail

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

template <class Sum, int N, class T, int K, class BTile>
TILEPIPE_DEVICE void mma_async(RegisterTile<Sum, N>& accumulator, const RegisterTile<T, K>& a,
                               const BTile& b_tile, bool accumulate, Site site = Site::here()) {
  auto b = mma_operand(b_tile);
  using B = decltype(b);
  static_assert(sizeof(T) == 2 && B::kRows == N && B::kDepth == K,
                "The tile does not fit its MMA: A is 64 x K of 16 bits and B is N x K, for N "
                "columns of sums.");
  constexpr isa::MmaOp kOp =
      detail::mma_op<T, typename B::Element, N>(false, B::kGeometry.transposed);
  TILEPIPE_UNROLL
  for (int k = 0; k < K; k += kOp.k) {
    isa::wgmma<kOp>(accumulator.registers, a.registers, k / 4, b.at_depth(k), accumulate || k > 0,
                    0, site);
  }
}

// Closes a group of MMAs.
TILEPIPE_DEVICE void mma_commit(Site site = Site::here()) { isa::wgmma_commit(site); }

// Waits until all but `Pending` groups have finished. Name the tile that you are about to read.
template <int Pending> TILEPIPE_DEVICE void mma_wait(Site site = Site::here()) {
  isa::wgmma_wait<Pending>(site);
}
template <int Pending, class Sum, int N>
TILEPIPE_DEVICE void mma_wait(RegisterTile<Sum, N>& result, Site site = Site::here()) {
  isa::wgmma_wait<Pending>(result.registers, site);
}

}  // namespace tilepipe
