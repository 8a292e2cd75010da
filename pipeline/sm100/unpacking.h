// Quantised weights by 16-bit tokens on SM100. Eight warps unpack each stage's weights into tensor
// memory, where the MMA takes them as its first operand: it sums weights * tokens^T.
//
//   TensorMemoryUnpacker<Weights> unpacker(accumulators.spare_columns(), role.warp, first_row);
//   unpacker.unpack(consumer.acquire(), k);  ready.signal();
//
//   TensorMemoryMma<Ring, UnpackedOperands<Ring>> tensor_cores(accumulators.spare_columns());
//
// `Weights` is a form of 128 rows, as for Hopper's `UnpackingMma`. See also ready_link.h.
#pragma once

#include <tilepipe/pipeline/sm100/tensor_memory_mma.h>
#include <tilepipe/pipeline/sm90/unpacking_mma.h>

namespace tilepipe {

// The columns of tensor memory that hold one stage's unpacked weights.
inline constexpr int kUnpackedColumns = kWeightStageCols / 2;

// For `TensorMemoryMma`: A is in tensor memory, and B is the payload's first tile.
template <class Ring> struct UnpackedOperands {
 private:
  using Tokens = typename Ring::PayloadType::template Tile<0>;
  using Element = typename Tokens::Element;
  static_assert(!Ring::kPaired && Ring::k_group_size == 1 && Tokens::kCols == kWeightStageCols,
                "Weights are unpacked by one block, 128 columns to a stage.");

 public:
  // What `TensorMemoryMma` asks of its operands.
  static constexpr isa::MmaOp kOp = detail::mma_op<Element, Element, Tokens::kRows>(false, false);
  static constexpr int kColumns = kUnpackedColumns;

  // The MMAs of one stage.
  TILEPIPE_DEVICE static void issue(isa::TmemAddress accumulator, isa::TmemAddress weights,
                                    const ConsumerStage<Ring>& stage, int j, bool accumulate,
                                    Site site) {
    constexpr u32 kInstruction = isa::instruction_descriptor(kOp, kTmemLanes);
    const auto tokens = detail::descriptor_of<0>(stage, j, site);
    TILEPIPE_UNROLL
    for (int k = 0; k < kWeightStageCols; k += 16) {
      isa::tcgen05_mma(accumulator, weights + k / 2, tokens + detail::pieces_to<Tokens>(k),
                       kInstruction, accumulate || k > 0, site);
    }
  }
};

// Each warp of a role of 8 makes one for each tile of the output.
template <class Weights> class TensorMemoryUnpacker {
  static_assert(Weights::kRows == kTmemLanes, "SM100 unpacks 128 rows of weights at a time.");

 public:
  // `warp` is its index in the role, and the tile starts at `first_row` of the weights.
  template <int Columns>
  TILEPIPE_DEVICE TensorMemoryUnpacker(SpareTensorMemory<Columns> spare, int warp, int first_row)
      : reader_{row_warp(warp) * kWarpRows, first_row},
        rows_(spare.address + row_warp(warp) * kWarpRows * kTmemLaneStride) {}

  // Of the stage that starts at column `k`, which it then releases.
  template <class Ring>
  TILEPIPE_DEVICE void unpack(ConsumerStage<Ring>&& stage, int k, Site site = Site::here()) {
    using Element = typename Ring::PayloadType::template Tile<0>::Element;
    using Operand = RegisterTile<Element, kUnpackedCols>;
    constexpr bool kByteWide =
        Ring::PayloadType::template Tile<1>::kSize == Weights::kRows * kWeightStageCols;
    // A full stage also says that the last MMAs on its columns are over.
    isa::tcgen05_fence_after_thread_sync(site);
    const isa::TmemAddress to = rows_ + static_cast<int>(stage.tile_index()) * kUnpackedColumns;
    TILEPIPE_UNROLL
    for (int col = 0; col < kWeightStageCols; col += kUnpackedCols) {
      // Otherwise ptxas starts all the stage's loads at once. For int8 they then take 64 registers,
      // and with two blocks to an SM a thread has 80.
      if (kByteWide && col > 0) isa::sync_warp(site);
      Operand operand;
      reader_.unpack(operand, stage, k, col, site);
      Vector<u32, Operand::kPairs> pairs;
      TILEPIPE_UNROLL
      for (int i = 0; i < Operand::kPairs; ++i) pairs[i] = operand.registers[{i, site}];
      isa::tcgen05_st<isa::TmemShape::k16x128b>(to + col / 2, pairs, site);
    }
    isa::tcgen05_wait_st(site);
    stage.release_after_use(site);
  }

  // Makes the finished sums good for a factor that the unpacked weights lack.
  template <int Cols>
  TILEPIPE_DEVICE static void finish(RegisterTile<float, Cols>& sums, Site site = Site::here()) {
    detail::restore_shortfall<Weights>(sums, site);
  }

 private:
  typename decltype(detail::reader_of<Weights>())::Type reader_;
  isa::TmemAddress rows_;
};

}  // namespace tilepipe
