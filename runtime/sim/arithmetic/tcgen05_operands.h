// What the bits of a tcgen05 instruction mean, and where its elements are in tensor memory.
#pragma once

#include <optional>
#include <string>

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/sim/core/tensor_memory_state.h>

namespace tilepipe::sim {

struct Refusal {
  ReportKind kind = ReportKind::kMisuse;
  std::string sentence;
};

// An instruction descriptor's fields.
struct Tcgen05Instruction {
  isa::MmaOp op;  // A type with no code reads as kBool.
  int m = 0;
  int a_scale_id = 0;
  int b_scale_id = 0;
  u32 other_bits = 0;

  static Tcgen05Instruction decode(isa::MmaKind kind, u32 bits);
  // `block` is the elements to a scale that the instruction's name gives.
  std::optional<Refusal> refusal(int block) const;

  // From the accumulator's address to that of a row.
  u32 row_offset(int row) const;
  TmemRegions accumulator(u32 address) const;
  TmemRegions scales(u32 address, int rows, int id) const;
};

std::optional<Refusal> refusal_of_descriptor(u64 descriptor);

// From the address of a tcgen05.ld or st to that of one thread's register.
u32 move_offset(isa::TmemShape shape, u32 thread, u32 index);
TmemRegion move_region(const isa::detail::TmemMove& move);

// [rows][op.scales()], or nothing if the four quarters of the lanes disagree.
std::optional<std::vector<u8>> read_scales(TensorMemory& memory, u32 address, int rows, int id,
                                           int count);
// One element in each byte, from the 32 bytes that shared memory holds of each row.
std::vector<u8> unpack_shared(const isa::MmaOp& op, DType type, std::vector<u8> stored);

}  // namespace tilepipe::sim
