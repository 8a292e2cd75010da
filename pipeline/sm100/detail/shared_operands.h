// The tcgen05 MMAs that a payload's tile types call for, with the copies of their scales.
#pragma once

#include <tilepipe/pipeline/mma_operand.h>
#include <tilepipe/pipeline/sm100/layouts.h>
#include <tilepipe/pipeline/tile_pipeline.h>
#include <tilepipe/runtime/isa/tcgen05.h>

namespace tilepipe::detail {

template <class Tile> constexpr DType operand_type() {
  return kSame<typename Tile::Element, u8> ? DType::kE2m1 : kDTypeOf<typename Tile::Element>;
}

// The tensor cores apply one-byte scales, which are a payload's last two tiles. f32 ones are for
// another role.
template <class Payload> using ScalesOfA = typename Payload::template Tile<Payload::kTiles - 2>;
template <class Payload> using ScalesOfB = typename Payload::template Tile<Payload::kTiles - 1>;
template <class Payload>
inline constexpr bool kHasByteScales = Payload::kTiles > 2 &&
                                       sizeof(typename ScalesOfA<Payload>::Element) == 1;

template <class Payload, int Blocks> constexpr isa::MmaOp tcgen05_op() {
  static_assert(Payload::kTiles % 2 == 0,
                "The payload is A and B, and then both their scales or none.");
  using A = typename Payload::template Tile<0>;
  using B = typename Payload::template Tile<1>;
  constexpr DType kA = operand_type<A>();
  constexpr DType kB = operand_type<B>();
  static_assert(
      A::kRows == kTmemLanes && B::kRows % 8 == 0 && B::kRows * Blocks <= 256 &&
          A::kCols == B::kCols,
      "The tiles do not fit an MMA: A has 128 rows, B a multiple of 8 up to 256, and both one "
      "depth.");
  constexpr auto kNarrow = [](DType type) {
    return type == DType::kE4m3 || type == DType::kE5m2 || type == DType::kE2m1;
  };
  constexpr bool kBytes = kNarrow(kA) && kNarrow(kB);
  static_assert(
      kBytes || (Payload::kTiles == 2 && kA == kB && (kA == DType::kBf16 || kA == DType::kF16)),
      "The tiles do not fit an MMA: use fp8 or fp4, or without scales bf16 or f16 for both.");
  isa::MmaOp op{.a = kA,
                .b = kB,
                .n = B::kRows * Blocks,
                .k = kBytes ? 32 : 16,
                .transpose_a = MmaOperand<typename A::Element, A::kLayout>::kGeometry.transposed,
                .transpose_b = MmaOperand<typename B::Element, B::kLayout>::kGeometry.transposed,
                .kind = kBytes ? isa::MmaKind::kF8f6f4 : isa::MmaKind::kPlain};
  if constexpr (kHasByteScales<Payload>) {
    constexpr DType kScale = kDTypeOf<typename ScalesOfA<Payload>::Element>;
    constexpr bool kPacked = kA == DType::kE2m1 && kB == DType::kE2m1;
    static_assert(kScale == kDTypeOf<typename ScalesOfB<Payload>::Element> &&
                      (kScale == DType::kUe8m0 || (kScale == DType::kUe4m3 && kPacked)),
                  "Both scales are ue8m0, or for two fp4 operands both ue4m3.");
    op.scale = kScale;
    op.k = kPacked ? 64 : 32;
    op.kind = !kPacked                  ? isa::MmaKind::kMxf8f6f4
              : kScale == DType::kUe8m0 ? isa::MmaKind::kMxf4
                                        : isa::MmaKind::kMxf4nvf4;
  }
  return op;
}

// One operand's scales on their way from a tile of shared memory into tensor memory.
template <Layout L> struct ScaleCopies {
  static constexpr int kRows = L.mode(0).size();
  static constexpr int kScales = L.size() / kRows;
  static_assert(L == scale_factor_layout(kRows, kScales) ||
                    L == stacked_scale_layout(kRows, kScales),
                "Lay scales out with scale_factor_layout or stacked_scale_layout.");
  static constexpr Layout kPlaces = tmem_scale_layout(kRows, kScales);
  static constexpr int kColumns = L.size() / kTmemLanes;

  // The copy sees an atom as 32 rows of 16 bytes, with 128 bytes from each 8 to the next.
  static constexpr isa::Tcgen05Descriptor descriptor(u32 address, isa::Lease lease) {
    return isa::Tcgen05Descriptor::of(isa::MatrixDescriptor::make(address, 0, 128, 16, lease));
  }
  // Calls `copy(column, descriptor)` for each atom of a tile.
  template <class Copy> static constexpr void each(isa::Tcgen05Descriptor tile, Copy copy) {
    TILEPIPE_UNROLL
    for (int atom = 0; atom < L.size() / kScaleAtomBytes; ++atom) {
      const int row = atom % (kRows / kScaleAtomRows) * kScaleAtomRows;
      const int scale = atom / (kRows / kScaleAtomRows) * kScaleAtomCols;
      copy(offset_in<kPlaces>(row, scale) / 4, tile + offset_in<L>(row, scale) / 16);
    }
  }
  // Where an MMA finds the scales from `scale` on.
  static constexpr int column(int scale) { return offset_in<kPlaces>(0, scale) / 4; }
  static constexpr int id(int scale) { return offset_in<kPlaces>(0, scale) % 4; }
};

// The descriptor of tile I of a stage's member: that of the ring's first, which the compiler makes
// once, and one addition.
template <int I, bool OfScales = false, class Stage>
TILEPIPE_DEVICE isa::Tcgen05Descriptor descriptor_of(const Stage& stage, int j, Site site) {
  auto first = stage.template tile<I>(j, site);
  using Tile = decltype(first);
  constexpr u32 kStride =
      SMemTileArray<Mutable<typename Tile::Element>, Tile::kLayout, 1>::tile_stride_bytes;
  first.ptr.address -= stage.tile_index(j) * kStride;
  // With this product in 64 bits, the ptxas of CUDA 13.0 crashes.
  const u32 pieces = stage.tile_index(j) * (kStride / 16);
  if constexpr (OfScales) {
    return ScaleCopies<Tile::kLayout>::descriptor(first.ptr.address, first.ptr.lease) + pieces;
  } else {
    return isa::Tcgen05Descriptor::of(mma_operand(first).descriptor) + pieces;
  }
}

// The pieces of 16 bytes from a tile's start to its column `k`.
template <class Tile> constexpr u64 pieces_to(int k) {
  return offset_in<Tile::kLayout>(0, k) * sizeof(typename Tile::Element) / 16;
}

// How the MMAs of one member of a stage are issued, where A and B are its first two tiles.
template <class Ring> class SharedOperands {
  using Payload = typename Ring::PayloadType;
  using A = typename Payload::template Tile<0>;
  using B = typename Payload::template Tile<1>;
  static constexpr int kBlocks = Ring::kPaired ? 2 : 1;

 public:
  static constexpr isa::MmaOp kOp = tcgen05_op<Payload, kBlocks>();
  // Of tensor memory, for each member.
  static constexpr int kColumns =
      kHasByteScales<Payload> ? (ScalesOfA<Payload>::kSize + ScalesOfB<Payload>::kSize) / kTmemLanes
                              : 0;

  TILEPIPE_DEVICE static void issue(isa::TmemAddress accumulator,
                                    [[maybe_unused]] isa::TmemAddress a_scales,
                                    const ConsumerStage<Ring>& stage, int j, bool accumulate,
                                    Site site) {
    const auto a = [first = descriptor_of<0>(stage, j, site)](int step) {
      return first + pieces_to<A>(step * kDepth);
    };
    const auto b = [first = descriptor_of<1>(stage, j, site)](int step) {
      return first + pieces_to<B>(step * kDepth);
    };
    constexpr isa::MmaOp kEach = kOp;
    if constexpr (kEach.block_scaled()) {
      using SFA = ScaleCopies<ScalesOfA<Payload>::kLayout>;
      using SFB = ScaleCopies<ScalesOfB<Payload>::kLayout>;
      static_assert(SFA::kRows == kTmemLanes && SFB::kRows == round_up(kOp.n, kScaleAtomRows) &&
                        SFA::kScales == kSteps * kOp.scales() && SFB::kScales == SFA::kScales,
                    "The scales do not fit their operands: give each row one for every block.");
      const isa::TmemAddress b_scales = a_scales + SFA::kColumns;
      const auto copy_to = [&](isa::TmemAddress first) {
        return [=](int column, isa::Tcgen05Descriptor atom) {
          isa::tcgen05_cp_scales<kBlocks>(first + column, atom, site);
        };
      };
      SFA::each(descriptor_of<Payload::kTiles - 2, true>(stage, j, site), copy_to(a_scales));
      SFB::each(descriptor_of<Payload::kTiles - 1, true>(stage, j, site), copy_to(b_scales));
      TILEPIPE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int first = step * kEach.scales();
        isa::tcgen05_mma_block_scaled<kOp.kind, kOp.k / kOp.scales(), kBlocks>(
            accumulator, a(step), b(step),
            isa::instruction_descriptor(kEach, kRows, SFA::id(first), SFB::id(first)),
            a_scales + SFA::column(first), b_scales + SFB::column(first), accumulate || step > 0,
            site);
      }
    } else {
      constexpr u32 kInstruction = isa::instruction_descriptor(kEach, kRows);
      TILEPIPE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        isa::tcgen05_mma<kOp.kind, kBlocks>(accumulator, a(step), b(step), kInstruction,
                                            accumulate || step > 0, site);
      }
    }
  }

 private:
  static constexpr int kRows = kTmemLanes * kBlocks;
  // In stored values.
  static constexpr int kDepth = kOp.k / kOp.elements_per_byte();
  static constexpr int kSteps = A::kCols / kDepth;
};

}  // namespace tilepipe::detail
