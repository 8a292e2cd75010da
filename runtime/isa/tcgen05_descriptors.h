// The addresses and descriptors that SM100's tcgen05 instructions take, in their own bits. ptxas
// checks none of them; the simulator checks them all.
//
//   constexpr u32 kInstruction = isa::instruction_descriptor({.n = 256}, /*m=*/128);
#pragma once

#include <tilepipe/runtime/isa/wgmma.h>

namespace tilepipe::isa {

// A place in tensor memory.
struct TmemAddress {
  u32 bits = 0;  // kTmemLaneStride * lane + column
  Lease lease = {};

  constexpr TmemAddress operator+(int offset) const {
    return {bits + static_cast<u32>(offset), lease};
  }
};

// Where an operand lies in shared memory: wgmma's descriptor, with a version in bit 46.
struct Tcgen05Descriptor {
  u64 bits = 0;
  Lease lease = {};

  static constexpr Tcgen05Descriptor of(MatrixDescriptor matrix) {
    return {matrix.bits() | u64{1} << 46, matrix.lease};
  }
  // The same operand, this many pieces of 16 bytes further on.
  constexpr Tcgen05Descriptor operator+(u64 pieces) const { return {bits + pieces, lease}; }
};

namespace detail {

constexpr u32 operand_code(MmaKind kind, DType type) {
  switch (type) {
    case DType::kBf16:
    case DType::kE5m2: return 1;
    case DType::kE2m3: return 3;
    case DType::kE3m2: return 4;
    case DType::kE2m1: return kind >= MmaKind::kMxf4 ? 1 : 5;
    default: return 0;
  }
}

constexpr u32 field(int value, int first_bit) { return static_cast<u32>(value) << first_bit; }

}  // namespace detail

// `op.k` follows from the kind: one instruction covers 32 bytes. A scale id is the byte of a column
// of tensor memory at which the instruction's scales begin.
constexpr u32 instruction_descriptor(MmaOp op, int m, int a_scale_id = 0, int b_scale_id = 0) {
  using detail::field;
  const u32 common = detail::operand_code(op.kind, op.a) << 7 |
                     detail::operand_code(op.kind, op.b) << 10 | field(op.negate_a ? 1 : 0, 13) |
                     field(op.negate_b ? 1 : 0, 14) | field(op.transpose_a ? 1 : 0, 15) |
                     field(op.transpose_b ? 1 : 0, 16) | field(op.n / 8, 17) | field(m / 16, 24);
  if (!op.block_scaled()) return common | field(op.d == DType::kF32 ? 1 : 0, 4);
  return common | field(b_scale_id, 4) | field(op.scale == DType::kUe8m0 ? 1 : 0, 23) |
         field(a_scale_id, 29);
}

}  // namespace tilepipe::isa
