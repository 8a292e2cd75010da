// A tile in shared memory as wgmma and tcgen05 address it: a descriptor that comes from the tile's
// layout, so that it cannot disagree with what TMA wrote.
//
//   const auto a = mma_operand(stage.tile<0>()).rows<64>(warpgroup);
#pragma once

#include <tilepipe/layout/algebra.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/thread.h>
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

// How the tensor cores walk a tile: in groups of 8 stored rows, each row one swizzle span wide.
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

// The operands of tile I of a ring's stages, or of `Rows` of its rows. An MMA role makes one, and
// each stage's descriptor then takes a single instruction.
template <class Ring, int I, int Rows = Ring::PayloadType::template Tile<I>::kRows>
class StageOperands {
  using Tile = typename Ring::PayloadType::template Tile<I>;
  static constexpr u32 kStride =
      SMemTileArray<typename Tile::Element, Tile::kLayout, 1>::tile_stride_bytes;

 public:
  // The whole warp constructs it, for the rows from `part * Rows` on.
  template <class Consumer>
  TILEPIPE_DEVICE explicit StageOperands(Consumer consumer, int part = 0,
                                         Site site = Site::here()) {
    const auto first = mma_operand(consumer.none().template tile<I>(0, site));
    // Without the shuffle, ptxas makes it again from the block's address for every stage.
    first_ = isa::shfl(first.template rows<Rows>(part).descriptor.low, 0, site);
  }

  template <class Stage>
  constexpr auto operator()(const Stage& stage, int j = 0, Site site = Site::here()) const {
    auto operand = mma_operand(stage.template tile<I>(j, site)).template rows<Rows>(0);
    operand.descriptor.low = first_ + stage.tile_index(j) * (kStride >> 4);
    return operand;
  }

 private:
  u32 first_;
};

}  // namespace tilepipe
