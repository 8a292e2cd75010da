// The plain values that instructions take, shared by the seam and the simulator.
#pragma once

#include <tilepipe/layout/base.h>
#include <tilepipe/layout/element_types.h>

namespace tilepipe {

// An encoded TMA descriptor. Its bits are the device's own; see runtime/device/tensor_map.h.
struct alignas(64) TensorMap {
  u64 words[16];
};

enum class AddressSpace : u8 { kGlobal, kShared };

namespace isa {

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

  constexpr int a_row_bytes() const { return (sparse ? k / 2 : k) * size_of(a); }
  // 32-bit registers of each thread.
  constexpr int a_registers() const { return a_row_bytes() / 8; }
  constexpr int b_registers() const { return k * size_of(b) / 16; }
  constexpr int d_registers() const { return n * size_of(d) / 8; }

  friend constexpr bool operator==(const MmaOp&, const MmaOp&) = default;
};

// What a TMA store does with the value that global memory holds.
enum class TmaReduce : u8 { kNone, kAdd, kMin, kMax, kAnd, kOr, kXor };

// What the simulator's reports call a barrier.
struct BarrierName {
  const char* owner = "";    // "operands"
  const char* purpose = "";  // "full"
  int stage = 0;
  const char* supplier = "";  // The role that completes it.
};

}  // namespace isa
}  // namespace tilepipe
