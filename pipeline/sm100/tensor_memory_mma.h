// SM100's MMA role, dense or block-scaled as its ring's payload is. It sums A * B^T over the stages
// that it is given, and has the tensor cores release each one when they have finished with it.
//
//   TensorMemoryMma<Ring> tensor_cores(output.spare_columns());
//   auto mma = tensor_cores.into(output.producer());
//   mma.start(consumer.acquire());
//   for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire());
//   mma.finish();
//
// One whole warp makes each call, and never waits for an MMA. A has 128 rows. fp4 is a tile of u8:
// packed where both operands are fp4, and beside fp8 with a gap after every 8 bytes.
#pragma once

#include <tilepipe/pipeline/mma_operand.h>
#include <tilepipe/pipeline/sm100/output_stage.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {
namespace detail {

template <class Tile> constexpr DType operand_type() {
  return kSame<typename Tile::Element, u8> ? DType::kE2m1 : kDTypeOf<typename Tile::Element>;
}

template <class Payload> constexpr isa::MmaOp tcgen05_op() {
  static_assert(Payload::kTiles == 2 || Payload::kHasScales,
                "The payload is A and B, and then both their scales or none.");
  using A = typename Payload::template Tile<0>;
  using B = typename Payload::template Tile<1>;
  constexpr DType kA = operand_type<A>();
  constexpr DType kB = operand_type<B>();
  static_assert(
      A::kRows == kTmemLanes && B::kRows % 8 == 0 && B::kRows <= 256 && A::kCols == B::kCols,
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
                .n = B::kRows,
                .k = kBytes ? 32 : 16,
                .transpose_a = MmaOperand<typename A::Element, A::kLayout>::kGeometry.transposed,
                .transpose_b = MmaOperand<typename B::Element, B::kLayout>::kGeometry.transposed,
                .kind = kBytes ? isa::MmaKind::kF8f6f4 : isa::MmaKind::kPlain};
  if constexpr (Payload::kHasScales) {
    constexpr DType kScale = kDTypeOf<typename Payload::template Tile<2>::Element>;
    constexpr bool kPacked = kA == DType::kE2m1 && kB == DType::kE2m1;
    static_assert(kScale == kDTypeOf<typename Payload::template Tile<3>::Element> &&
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

  // Calls `copy(column, descriptor)` for each atom of the tile at `address`.
  template <class Copy> static constexpr void each(u32 address, isa::Lease lease, Copy copy) {
    TILEPIPE_UNROLL
    for (int atom = 0; atom < L.size() / kScaleAtomBytes; ++atom) {
      const int row = atom % (kRows / kScaleAtomRows) * kScaleAtomRows;
      const int scale = atom / (kRows / kScaleAtomRows) * kScaleAtomCols;
      // The copy sees an atom as 32 rows of 16 bytes, with 128 bytes from each 8 to the next.
      const auto rows = isa::MatrixDescriptor::make(address, 0, 128, 16, lease);
      copy(offset_in<kPlaces>(row, scale) / 4,
           isa::Tcgen05Descriptor::of(rows.advanced(static_cast<u32>(offset_in<L>(row, scale)))));
    }
  }
  // Where an MMA finds the scales from `scale` on.
  static constexpr int column(int scale) { return offset_in<kPlaces>(0, scale) / 4; }
  static constexpr int id(int scale) { return offset_in<kPlaces>(0, scale) % 4; }
};

}  // namespace detail

// The columns of tensor memory that the role needs beside its accumulators. Each stage has its own,
// since PTX does not promise that a copy waits for the MMAs before it.
template <class Pipe> constexpr int scale_columns() {
  using Payload = typename Pipe::PayloadType;
  if constexpr (Payload::kHasScales) {
    return (Payload::template Tile<2>::kSize + Payload::template Tile<3>::kSize) / kTmemLanes *
           Pipe::num_pipeline_stages;
  } else {
    return 0;
  }
}

// Make one for the kernel, and call `into` for each tile of the output.
template <class Ring> class TensorMemoryMma {
  using Payload = typename Ring::PayloadType;
  template <int I> using Tile = typename Payload::template Tile<I>;
  static_assert(Ring::kConsumer.threads <= kWarpThreads && Ring::kSharedBy.size() == 1,
                "This MMA role needs a Link to one warp, which no other block shares.");

 public:
  using Stage = ConsumerStage<Ring>;
  static constexpr isa::MmaOp kOp = detail::tcgen05_op<Payload>();
  static constexpr int kScaleColumns = scale_columns<Ring>();

  // A block-scaled ring needs the `OutputLink`'s `spare_columns()`, and a dense one nothing.
  template <int Columns = 0>
  constexpr explicit TensorMemoryMma(SpareTensorMemory<Columns> scales = {})
      : scales_(scales.address) {
    static_assert(
        Columns >= kScaleColumns,
        "The scales need tensor memory: give the OutputLink scale_columns<Ring>() to spare.");
  }

  // An `MmaRole` for one tile, which owns that tile's accumulator.
  template <int Columns> struct Into {
    using Stage = ConsumerStage<Ring>;
    const TensorMemoryMma& mma;
    OutputMmaStage<Columns> accumulator;

    // `start` overwrites the accumulator, and `add` adds to it.
    TILEPIPE_DEVICE void start(Stage&& stage, StagePlace /*place*/ = {},
                               Site site = Site::here()) const {
      mma.issue(accumulator, stage, Ring::k_group_size, false, site);
    }
    TILEPIPE_DEVICE void add(Stage&& stage, StagePlace /*place*/ = {},
                             Site site = Site::here()) const {
      mma.issue(accumulator, stage, Ring::k_group_size, true, site);
    }
    // Hands the accumulator to the epilogue, which gets it when the MMAs are over.
    TILEPIPE_DEVICE void finish(Site site = Site::here()) { accumulator.release(site); }
  };
  // Takes the accumulator that `OutputLink::producer` gives.
  template <int Columns>
  TILEPIPE_DEVICE Into<Columns> into(OutputMmaStage<Columns>&& accumulator) const {
    return {*this, detail::move(accumulator)};
  }

  // The same calls for an accumulator that you hold.
  // `members` is for a short group: how many of its tiles were loaded.
  template <int Columns>
  TILEPIPE_DEVICE void start(const OutputMmaStage<Columns>& accumulator, Stage&& stage,
                             int members = Ring::k_group_size, Site site = Site::here()) const {
    issue(accumulator, stage, members, false, site);
  }
  template <int Columns>
  TILEPIPE_DEVICE void add(const OutputMmaStage<Columns>& accumulator, Stage&& stage,
                           int members = Ring::k_group_size, Site site = Site::here()) const {
    issue(accumulator, stage, members, true, site);
  }

 private:
  // In stored values.
  static constexpr int kDepth = kOp.k / kOp.elements_per_byte();
  static constexpr int kSteps = Tile<0>::kCols / kDepth;

  template <int Columns>
  TILEPIPE_DEVICE void issue(const OutputMmaStage<Columns>& accumulator, Stage& stage, int members,
                             bool accumulate, Site site) const {
    static_assert(Columns >= kOp.n,
                  "The accumulator is narrower than B has rows: widen its stages.");
    isa::require_inside(members >= 1 && members <= Ring::k_group_size,
                        "the count of members is outside the stage's group", site);
    // A full stage also says that the last MMAs on its scales' columns are over.
    if constexpr (kOp.block_scaled()) isa::tcgen05_fence_after_thread_sync(site);
    if (isa::elect_one(site)) {
      TILEPIPE_UNROLL
      for (int j = 0; j < Ring::k_group_size; ++j) {
        if (j == 0 || j < members)
          issue_member(accumulator.address(), stage, j, accumulate || j > 0, site);
      }
      isa::tcgen05_commit(stage.mbar().address, site);
    }
    stage.release_without_signal(site);
  }

  TILEPIPE_DEVICE void issue_member(isa::TmemAddress accumulator, const Stage& stage, int j,
                                    bool accumulate, Site site) const {
    const auto a = mma_operand(stage.template tile<0>(j, site));
    const auto b = mma_operand(stage.template tile<1>(j, site));
    const auto at = [](auto tile, int step) {
      return isa::Tcgen05Descriptor::of(tile.at_depth(step * kDepth));
    };
    constexpr isa::MmaOp kEach = kOp;
    if constexpr (kEach.block_scaled()) {
      using SFA = detail::ScaleCopies<Tile<2>::kLayout>;
      using SFB = detail::ScaleCopies<Tile<3>::kLayout>;
      static_assert(SFA::kRows == kTmemLanes && SFB::kRows == round_up(kOp.n, kScaleAtomRows) &&
                        SFA::kScales == kSteps * kOp.scales() && SFB::kScales == SFA::kScales,
                    "The scales do not fit their operands: give each row one for every block.");
      const int member = static_cast<int>(stage.stage()) * Ring::k_group_size + j;
      const isa::TmemAddress a_scales = scales_ + member * (SFA::kColumns + SFB::kColumns);
      const isa::TmemAddress b_scales = a_scales + SFA::kColumns;
      copy_scales<SFA>(a_scales, stage.template tile<2>(j, site).ptr, site);
      copy_scales<SFB>(b_scales, stage.template tile<3>(j, site).ptr, site);
      TILEPIPE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int first = step * kEach.scales();
        isa::tcgen05_mma_block_scaled<kOp.kind, kOp.k / kOp.scales()>(
            accumulator, at(a, step), at(b, step),
            isa::instruction_descriptor(kEach, kTmemLanes, SFA::id(first), SFB::id(first)),
            a_scales + SFA::column(first), b_scales + SFB::column(first), accumulate || step > 0,
            site);
      }
    } else {
      constexpr u32 kInstruction = isa::instruction_descriptor(kEach, kTmemLanes);
      TILEPIPE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        isa::tcgen05_mma<kOp.kind>(accumulator, at(a, step), at(b, step), kInstruction,
                                   accumulate || step > 0, site);
      }
    }
  }

  template <class Copies, class T>
  TILEPIPE_DEVICE static void copy_scales(isa::TmemAddress to, SharedPtr<T> from, Site site) {
    Copies::each(from.address, from.lease, [&](int column, isa::Tcgen05Descriptor atom) {
      isa::tcgen05_cp_scales(to + column, atom, site);
    });
  }

  isa::TmemAddress scales_;
};

}  // namespace tilepipe
