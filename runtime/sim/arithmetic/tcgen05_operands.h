// What the bits of a tcgen05 instruction mean, and where its elements are in tensor memory.
#pragma once

#include <optional>
#include <string>

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/sim/arithmetic/fragments.h>
#include <tilepipe/runtime/sim/core/tensor_memory_state.h>

namespace tilepipe::sim {

struct Refusal {
  ReportKind kind = ReportKind::kMisuse;
  std::string sentence;
};

// An instruction descriptor's fields.
struct Tcgen05Instruction {
  isa::MmaOp op;  // A type with no code reads as kBool.
  int m = 0;      // The rows of one block.
  int blocks = 1;
  int a_scale_id = 0;
  int b_scale_id = 0;
  u32 other_bits = 0;

  static Tcgen05Instruction decode(isa::MmaKind kind, u32 bits);
  // With what the instruction's name adds.
  static Tcgen05Instruction decode(const isa::detail::Tcgen05Mma& mma);
  // `block` is the elements to a scale that the instruction's name gives.
  std::optional<Refusal> refusal(int block, bool foreign = false) const;

  // From the accumulator's address to that of a row.
  u32 row_offset(int row) const;
  // A pair with 64 rows in each block has the right half of a row 64 lanes below the left.
  int halves() const { return blocks == 2 && m == 64 ? 2 : 1; }
  TmemRegions rows_at(u32 address, int columns) const;
  TmemRegions accumulator(u32 address) const;
  TmemRegions scales(u32 address, int rows, int id) const;
};

std::optional<Refusal> refusal_of_descriptor(u64 descriptor);

// From the address of a tcgen05.ld or st to that of one thread's register.
u32 move_offset(isa::TmemShape shape, u32 thread, u32 index);
u32 move_offset(const isa::detail::TmemMove& move, u32 thread, u32 index);
TmemRegions move_regions(const isa::detail::TmemMove& move);

// What a tcgen05.cp moves: rows of shared memory, which the quarters of the lanes may repeat.
struct TmemCopyShape {
  int rows = kWarpThreads;
  int row_bytes = kCellBytes;
  bool neighbours_alike = false;  // Of 64 rows: quarters 0 and 1 get the same, and not 0 and 2.
  int blocks = 1;

  u32 row_of(u32 lane) const {
    return neighbours_alike ? lane / 64 * 32 + lane % 32 : lane % static_cast<u32>(rows);
  }
};

// [rows][op.scales()], or nothing if the four quarters of the lanes disagree.
std::optional<std::vector<u8>> read_scales(TensorMemory& memory, u32 address, int rows, int id,
                                           int count);
// An operand's rows, with a byte for each element of fp4.
std::vector<u8> elements_of(const isa::MmaOp& op, DType type, const SharedOperand& operand,
                            std::span<const u8> smem);

}  // namespace tilepipe::sim
