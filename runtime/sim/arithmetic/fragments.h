// Where the elements of an MMA's operands are: in which thread's registers, or at which address
// of shared memory.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <tilepipe/runtime/isa/simulator.h>
#include <tilepipe/runtime/sim/arithmetic/tensor_core.h>

namespace tilepipe::sim {

// The operands of each thread of a warp or a warpgroup.
using ThreadOperands = std::span<const isa::detail::MmaOperands>;

// A sentence if no card has such an instruction. `m` is 64 for wgmma and 16 for mma.sync.
std::optional<std::string> why_no_instruction(const isa::MmaOp& op, int m, bool a_in_registers);

// An operand in shared memory, by its descriptor's bits.
class SharedOperand {
 public:
  // `element_bytes` matters only to a transposed one.
  SharedOperand(u64 descriptor, int rows, int row_bytes, bool transposed, int element_bytes = 2);

  // The offset of every 16 bytes that the instruction reads.
  std::span<const u32> pieces() const { return pieces_; }
  // [rows][row_bytes]. `smem` starts at offset `first_offset`.
  std::vector<u8> gather(std::span<const u8> smem, u32 first_offset) const;
  // The same for fp4 with a gap after each 8 bytes, which gives each element a byte.
  std::vector<u8> gather_nibbles(std::span<const u8> smem, u32 first_offset) const;

 private:
  std::vector<u8> by_rows(std::vector<u8> stored) const;

  size_t rows_;
  size_t row_bytes_;
  size_t element_bytes_;
  bool transposed_;
  std::vector<u32> pieces_;
};

// `registers` is [thread][register].
std::vector<u8> a_from_fragments(const isa::MmaOp& op, std::span<const u32> registers);
std::vector<u8> b_from_fragments(const isa::MmaOp& op, std::span<const u32> registers);
// For Blackwell's kinds of mma.sync: gives each element of `matrices` the low bits of a byte, and
// adds the scales that the selectors name. A sentence where PTX leaves the result undefined.
std::optional<std::string> unpack_narrow_fragments(ThreadOperands threads, MmaMatrices& matrices);
// Two elements from each byte, the low nibble first.
std::vector<u8> unpack_nibbles(std::span<const u8> packed);
// Whether the types go together, for any kind but the plain one.
bool narrow_types_match(const isa::MmaOp& op);
// A code that PTX leaves undefined sets `undefined`, and its two fields are read as they are.
std::vector<u8> b_index_from_metadata(const isa::MmaOp& op, ThreadOperands threads,
                                      bool* undefined = nullptr);

// Between the threads' accumulators and a row-major matrix with one element in each word.
void gather_accumulator(ThreadOperands threads, std::span<u32> matrix);
void scatter_accumulator(std::span<const u32> matrix, ThreadOperands threads);

}  // namespace tilepipe::sim
