// Operations on several narrow values in one register, from which the microscaled formats are made
// and unpacked. They give the same bits on every backend.
//
//   u32 low_bytes = isa::prmt(first, second, 0x4040);
//   u32 scaled = isa::mul_bf16x2(pair, scales);
#pragma once

#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/cvt_microscaled.h>

namespace tilepipe::isa {

// Byte i of the result is the one of the eight that nibble i of `selector`, 0 to 7, names.
TILEPIPE_DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 result = 0;
#if TILEPIPE_GPU
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  for (int i = 0; i < 4; ++i) {
    const u64 byte = (u64{high} << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff;
    result |= static_cast<u32>(byte) << 8 * i;
  }
#endif
  return result;
}

// (word & mask) ^ flip. With two constants, the compiler would make two instructions of it.
TILEPIPE_DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flip) {
#if TILEPIPE_GPU
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flip));
  return word;
#else
  return (word & mask) ^ flip;
#endif
}

#if !TILEPIPE_GPU
namespace detail {

// a * b + c on each half. Unless c is -0, that must be exact in f32.
template <class T> u32 fma_on_halves(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) -> u32 {
    const auto of = [&](u32 pair) { return T{static_cast<u16>(pair >> shift)}.to_float(); };
    const float x = of(a) * of(b) + of(c);
    if (__builtin_isnan(x) != 0) return 0x7fff;
    const auto bits = bit_cast<u32>(x);
    return T::kType == DType::kBf16 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : T::from(x).bits;
  };
  return half(0) | half(16) << 16;
}

}  // namespace detail
#endif

// On pairs of bf16 or f16: to nearest even, and subnormals are kept.
template <class T> TILEPIPE_DEVICE u32 mul_pair(u32 a, u32 b) {
#if TILEPIPE_GPU
  using Name = detail::Spelled<detail::Text{} + "mul.rn" + T::kType + "x2">;
  asm("%2 %0, %0, %1;" : "+r"(a) : "r"(b), "C"(Name::kChars));
  return a;
#else
  return detail::fma_on_halves<T>(a, b, 0x80008000);
#endif
}
TILEPIPE_DEVICE u32 mul_bf16x2(u32 a, u32 b) { return mul_pair<bf16>(a, b); }

// The same for a * b + c, which must be exact in f32.
template <class T> TILEPIPE_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
#if TILEPIPE_GPU
  using Name = detail::Spelled<detail::Text{} + "fma.rn" + T::kType + "x2">;
  asm("%3 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c), "C"(Name::kChars));
  return a;
#else
  return detail::fma_on_halves<T>(a, b, c);
#endif
}

// Half `half` of `pair`, twice. ptxas folds this into the packed operation that uses it.
TILEPIPE_DEVICE u32 both_halves(u32 pair, int half) {
#if TILEPIPE_GPU
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half == 0 ? low : high));
  return pair;
#else
  return (pair >> 16 * half & 0xffff) * 0x10001;
#endif
}

// |x| for an operand: unlike `abs` it leaves a NaN's bits open, and so costs no instruction.
TILEPIPE_DEVICE float magnitude(float x) {
#if TILEPIPE_GPU
  return fabsf(x);
#else
  return __builtin_fabsf(x);
#endif
}

// Like `max`, but a NaN wins.
TILEPIPE_DEVICE float max_nan(float a, float b) {
#if TILEPIPE_GPU
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return __builtin_isunordered(a, b) != 0 ? detail::with_gpu_nan(a + b) : max(a, b);
#endif
}

// Four of `cvt_e2m1x2`, the first value lowest. A NaN must be positive, as every computed one is.
TILEPIPE_DEVICE u32 cvt_e2m1x8(const float* values) {
#if TILEPIPE_GPU && __CUDA_ARCH__ >= 1000
  Vector<e2m1x2, 4> pairs;
  TILEPIPE_UNROLL
  for (int i = 0; i < 4; ++i) pairs[i] = cvt_e2m1x2(values[2 * i], values[2 * i + 1]);
  return bit_cast<u32>(pairs);
#else
  // A code is the least of three lines and 7, and a sum with 2^23 rounds each to an integer. Half
  // of this runs on the multipliers, where four pairs would all queue for the integer unit.
  constexpr float kRounder = 0x1p23F;
  constexpr u32 kZero = bit_cast<u32>(kRounder);
  u32 word = 0;
  u32 excess = 0;
  TILEPIPE_UNROLL
  for (int i = 7; i >= 0; --i) {
    const auto line = [size = magnitude(values[i])](float slope, float start) {
      return bit_cast<u32>(fma_rn(size, slope, kRounder + start));
    };
    const u32 code = min_of(min_of(line(2, 0), line(1, 2)), min_of(line(0.5F, 4), kZero + 7));
    const auto bits = bit_cast<u32>(values[i]);
#if TILEPIPE_GPU
    word = __funnelshift_l(bits, word, 1) * 8 + code;
#else
    word = (word << 1 | bits >> 31) * 8 + code;
#endif
    excess = excess * 16 + kZero;
  }
  return word - excess;
#endif
}

}  // namespace tilepipe::isa
