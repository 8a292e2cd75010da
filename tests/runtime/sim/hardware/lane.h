// What the kernels that try each instruction share.
#pragma once

#include <tilepipe/runtime/isa/isa.h>

namespace tilepipe::testing {

// One thread's supply of inputs, and its log.
struct Lane {
  GlobalPtr<u32> next;
  u32 state;

  // Without bit 6 of any byte, the word is finite and below 2 in every float type.
  TILEPIPE_DEVICE u32 word() {
    state = state * 1664525 + 1013904223;
    return (state ^ state >> 15) & 0xbfbfbfbf;
  }
  // Of either sign, from 2^-7 to below 2^9.
  TILEPIPE_DEVICE float number() { return bit_cast<float>((word() & 0x87ffffff) + (120 << 23)); }
  template <int N> TILEPIPE_DEVICE Vector<u32, N> words() {
    Vector<u32, N> values;
    TILEPIPE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = word();
    return values;
  }
  // Codes 4 and 14, which every sparse type has.
  TILEPIPE_DEVICE u32 metadata() { return 0x44444444 + (word() & 0x11111111) * 10; }

  // The shift keeps two wrong signs from cancelling.
  static constexpr u32 mixed(u32 hash, u32 word) { return (hash ^ hash >> 15) * 31 + word; }

  // Values wider than a word are logged as a hash.
  template <class T> TILEPIPE_DEVICE void log(const T& value) {
    u32 hash = 0;
    if constexpr (sizeof(T) < 4) {
      hash = bit_cast<detail::Select<sizeof(T) == 1, u8, u16>>(value);
    } else {
      const auto parts = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
      TILEPIPE_UNROLL
      for (int i = 0; i < static_cast<int>(sizeof(T) / 4); ++i) hash = mixed(hash, parts[i]);
    }
    next.store(hash);
    next = next + 1;
  }
};

// With A in shared memory, and then in registers.
template <isa::MmaOp Op> TILEPIPE_DEVICE void log_wgmma(Lane& lane, u32 operands) {
  using Sum = detail::Select<Op.d == DType::kF32, float, u32>;
  const auto a_tile = isa::MatrixDescriptor::make(operands, 1024, 128, 16);
  const auto b_tile = isa::MatrixDescriptor::make(operands + 2048, 4096, 128, 16);
  const u32 metadata = lane.metadata();
  isa::Registers<u32, 4> a;
  TILEPIPE_UNROLL
  for (int i = 0; i < 4; ++i) a[i] = lane.word();
  isa::Registers<Sum, Op.d_registers()> d;
  isa::wgmma_fence_also(a);
  isa::wgmma_fence(d);
  isa::wgmma<Op>(d, a_tile, b_tile, false, metadata);
  if constexpr (!Op.transpose_a) isa::wgmma<Op>(d, a, 0, b_tile.advanced(128), true, metadata);
  isa::wgmma_commit();
  isa::wgmma_wait<0>(d);
  u32 hash = 0;
  TILEPIPE_UNROLL
  for (int i = 0; i < Op.d_registers(); ++i) hash = Lane::mixed(hash, bit_cast<u32>(d[i]));
  lane.log(hash);
}

}  // namespace tilepipe::testing
