// The plain values that instructions take, shared by the seam and the simulator.
#pragma once

#include <tilepipe/layout/base.h>
#include <tilepipe/layout/element_types.h>

namespace tilepipe {

// An encoded TMA descriptor. Its bits are the device's own; see runtime/device/tensor_map.h.
struct alignas(64) TensorMap {
  u64 words[16];
};

// Which memory an address is in.
enum class AddressSpace : u8 { kGlobal, kShared };

// SM100's tensor memory has lanes, which are its rows, of 32-bit columns.
inline constexpr int kTmemLanes = 128;
inline constexpr int kTmemColumns = 512;
inline constexpr int kTmemLaneStride = 1 << 16;  // In an address.

namespace isa {

// The families of MMA that Blackwell adds. The last three have block scales, and the last two take
// only e2m1, packed two to a byte.
enum class MmaKind : u8 { kPlain, kF8f6f4, kMxf8f6f4, kMxf4, kMxf4nvf4 };

// One tensor-core instruction: D = A * B + D, with M of 64 for `wgmma` and 16 for `mma`.
struct MmaOp {
  DType d = DType::kF32;
  DType a = DType::kBf16;
  DType b = DType::kBf16;
  int n = 8;
  int k = 16;           // Of the dense product.
  bool sparse = false;  // A holds half of K, placed by metadata.
  int selector = 0;     // Which threads' metadata is read.
  bool transpose_a = false;
  bool transpose_b = false;
  bool negate_a = false;
  bool negate_b = false;
  bool saturate = false;
  MmaKind kind = MmaKind::kPlain;
  DType scale = DType::kUe8m0;  // One for 32 elements. kMxf4nvf4 also takes a ue4m3 for 16.
  bool short_blocks = false;    // kMxf4nvf4 only: a ue8m0 is for 16 elements too.

  constexpr bool block_scaled() const { return kind >= MmaKind::kMxf8f6f4; }
  constexpr int elements_per_byte() const { return kind >= MmaKind::kMxf4 ? 2 : 1; }
  // Along one row of the instruction.
  constexpr int scales() const {
    return block_scaled() ? k / (scale == DType::kUe4m3 || short_blocks ? 16 : 32) : 0;
  }
  constexpr int a_row_bytes() const {
    return (sparse ? k / 2 : k) * size_of(a) / elements_per_byte();
  }
  constexpr int b_row_bytes() const { return k * size_of(b) / elements_per_byte(); }
  // 32-bit registers of each thread.
  constexpr int a_registers() const { return a_row_bytes() / 8; }
  constexpr int b_registers() const { return b_row_bytes() / 16; }
  constexpr int d_registers() const { return n * size_of(d) / 8; }

  friend constexpr bool operator==(const MmaOp&, const MmaOp&) = default;
};

// A thread's register of block scales for `mma_block_scaled`, and which part of which threads'
// registers the instruction reads. The selectors are the same in the whole warp.
struct MmaScales {
  u32 word = 0;
  int byte_id = 0;    // The byte of the first block along K: a multiple of `MmaOp::scales()`.
  int thread_id = 0;  // Of each four lanes, the pair (0 or 1) for A, or the lane (0 to 3) for B.
};

// The lanes and the bits of each that one repeat of a tcgen05.ld or st moves.
enum class TmemShape : u8 { k32x32b, k16x64b, k16x128b, k16x256b };

// Of each thread.
constexpr int registers_per_repeat(TmemShape shape) {
  return shape == TmemShape::k16x256b ? 4 : shape == TmemShape::k16x128b ? 2 : 1;
}

// What a TMA store does with the value that global memory holds.
enum class TmaReduce : u8 { kNone, kAdd, kMin, kMax, kAnd, kOr, kXor };

namespace detail {

// Whether a copy with no tensor map has this reduction for this type.
constexpr bool has_bulk_reduction(TmaReduce reduce, DType type) {
  if (reduce == TmaReduce::kNone) return true;
  if (type == DType::kF16 || type == DType::kBf16) return reduce <= TmaReduce::kMax;
  if (type == DType::kF32 || type == DType::kF64) return reduce == TmaReduce::kAdd;
  return !is_float(type) && size_of(type) >= 4;
}

}  // namespace detail

// Which lines L2 should give up first: a hint, which changes no result.
enum class L2Policy : u64 {
  kNormal = 0,
  kEvictFirst = 0x02F0000000000000,  // For what is read once.
  kEvictLast = 0x04F0000000000000,   // For what other blocks will read again.
};

// PTX keeps these bits opaque. ptxas makes the last two of `createpolicy.fractional` for a fraction
// of 1, and CUTLASS passes all three as constants.
constexpr u64 bits_of(L2Policy policy) { return static_cast<u64>(policy) | 0x1000000000000000; }

// What the simulator's reports call a barrier.
struct BarrierName {
  const char* owner = "";    // "operands"
  const char* purpose = "";  // "full"
  int stage = 0;
  const char* supplier = "";  // The role that completes it.
};

}  // namespace isa
}  // namespace tilepipe
