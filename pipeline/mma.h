// Tensor-core products of whole tiles. The instruction and its descriptors come from the tiles'
// types, so they cannot disagree with what TMA wrote.
//
//   mma_fence(sums);
//   mma_async(sums, a, b, /*accumulate=*/k > 0);  // sums (+)= a[64, K] * b[N, K]^T
//   mma_commit();
//   mma_wait<0>(sums);
//
// A whole warpgroup makes each call. For 16-bit types either tile may be a `transposed()` view,
// and `a` may be a `RegisterTile`.
#pragma once

#include <tilepipe/pipeline/register_tile.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/wgmma.h>

namespace tilepipe {
namespace detail {

// How wgmma walks a tile: in groups of 8 stored rows, each row one swizzle span wide.
struct OperandGeometry {
  bool fits = false;
  bool transposed = false;  // Stored with M or N adjacent, not K.
  int span_bytes = 0;
  u32 leading_bytes = 0;
  u32 stride_bytes = 0;

  static constexpr OperandGeometry of(const Layout& tile, int element_bytes) {
    if (tile.rank() != 2) return {};
    const bool transposed = coalesce(tile.mode(1)).stride[0] != 1;
    const Layout down = coalesce(tile.mode(transposed ? 1 : 0));
    const Layout along = coalesce(tile.mode(transposed ? 0 : 1));
    const int span = tile.swizzle.span_bytes();
    const int panel = span / element_bytes;
    const auto to_next_rows = static_cast<u32>(down.size() > 8 ? down(8) * element_bytes : 0);
    const auto to_next_panel =
        static_cast<u32>(along.size() > panel ? along(panel) * element_bytes : 0);
    const bool fits = tile.swizzle == Swizzle::of_bytes(span) && span <= 128 &&
                      (!transposed || element_bytes == 2) && down.stride[0] == panel &&
                      (down.leaves == 1 || (down.leaves == 2 && down.shape[0] == 8)) &&
                      along.stride[0] == 1 &&
                      (along.leaves == 1 ? along.size() <= panel
                                         : along.leaves == 2 && along.shape[0] == panel) &&
                      to_next_rows % static_cast<u32>(span == 16 ? 16 : 8 * span) == 0 &&
                      to_next_panel % static_cast<u32>(span == 16 ? 16 : 8 * span) == 0;
    if (transposed && span == 16) return {fits, true, span, to_next_rows, to_next_panel};
    return {fits, transposed, span, to_next_panel, to_next_rows};
  }
};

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

// A shared-memory tile as the tensor cores address it. `mma_async` makes one from a tile; make it
// yourself to move that arithmetic off the path between two MMAs.
template <class T, Layout L> struct MmaOperand {
  using Element = T;
  static constexpr int kRows = L.mode(0).size();
  static constexpr int kDepth = L.size() / kRows;
  static constexpr detail::OperandGeometry kGeometry = detail::OperandGeometry::of(L, sizeof(T));
  static_assert(
      kGeometry.fits && kDepth * sizeof(T) % 32 == 0,
      "The tile does not fit its MMA: lay it out with k_major, a multiple of 32 bytes deep.");

  isa::MatrixDescriptor descriptor;

  // Rows `index * Rows` onwards.
  template <int Rows> constexpr auto rows(int index) const {
    constexpr Layout kPart = composition(L, Tiler::of_shape(Rows, kDepth));
    return MmaOperand<T, kPart>{descriptor.advanced(bytes(offset_in<L>(index * Rows, 0)))};
  }
  // Columns `index * Depth` onwards, for a multiple of the swizzle's span.
  template <int Depth> constexpr auto columns(int index) const {
    constexpr Layout kPart = composition(L, Tiler::of_shape(kRows, Depth));
    return MmaOperand<T, kPart>{at_depth(index * Depth)};
  }
  constexpr isa::MatrixDescriptor at_depth(int k) const {
    return descriptor.advanced(bytes(offset_in<L>(0, k)));
  }

 private:
  static constexpr u32 bytes(int elements) { return static_cast<u32>(elements) * u32{sizeof(T)}; }
};

template <class T, Layout L> constexpr auto mma_operand(TensorView<SharedPtr<T>, L> tile) {
  using Operand = MmaOperand<detail::Mutable<T>, L>;
  constexpr detail::OperandGeometry kGeometry = Operand::kGeometry;
  return Operand{isa::MatrixDescriptor::make(tile.ptr.address, kGeometry.leading_bytes,
                                             kGeometry.stride_bytes, kGeometry.span_bytes,
                                             tile.ptr.lease)};
}
template <class T, Layout L> constexpr MmaOperand<T, L> mma_operand(MmaOperand<T, L> operand) {
  return operand;
}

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

// sums = a * b^T, plus sums if `accumulate`, in order along K.
template <class Sum, int N, class ATile, class BTile>
TILEPIPE_DEVICE void mma_async(RegisterTile<Sum, N>& sums, const ATile& a_tile, const BTile& b_tile,
                               bool accumulate, Site site = Site::here()) {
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
    isa::wgmma<kOp>(sums.registers, a.at_depth(k), b.at_depth(k), accumulate || k > 0, 0, site);
  }
}

template <class Sum, int N, class T, int K, class BTile>
TILEPIPE_DEVICE void mma_async(RegisterTile<Sum, N>& sums, const RegisterTile<T, K>& a,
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
    isa::wgmma<kOp>(sums.registers, a.registers, k / 4, b.at_depth(k), accumulate || k > 0, 0,
                    site);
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
