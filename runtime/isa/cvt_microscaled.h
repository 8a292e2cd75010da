// Conversions to and from the types of the microscaled formats. Blackwell has an instruction for
// each; on Hopper a few ordinary ones give the same bits.
//
//   e2m1x2 pair = isa::cvt_e2m1x2(first, second);
//   ue8m0 scale = isa::cvt_ue8m0</*RoundUp=*/true>(amax / 6);
#pragma once

#include <tilepipe/runtime/isa/cvt.h>

namespace tilepipe::isa {
namespace detail {

TILEPIPE_DEVICE u32 e2m1_by_arithmetic(float value) {
#if TILEPIPE_GPU
  const float capped = fminf(value, 6.0F);  // NaN becomes 6.
  const float size = fminf(fabsf(capped), 6.0F);
#else
  const float capped = value < 6.0F ? value : 6.0F;
  const float size = min_of(__builtin_fabsf(capped), 6.0F);
#endif
  // Beside 2^22 times the value's power of two, the last bit of a sum is one step of e2m1.
  const auto unit = bit_cast<float>(max_of(bit_cast<u32>(size), 0x3f800000U) & 0x7f800000U);
  const auto sum = bit_cast<u32>(unit * 0x1p22F + size);
  // The steps, plus two codes for each doubling of the unit. The 6 cancels the exponent's bias.
  return ((sum + (sum >> 22) + 6) & 7) | (bit_cast<u32>(capped) >> 28 & 8);
}

constexpr f16 f16_by_table(e2m1 value) {
  constexpr u64 kHighBytes = 0x464442403e3c3800;
  return {
      static_cast<u16>((kHighBytes >> (value.bits & 7) * 8 & 0xff) << 8 | (value.bits & 8U) << 12)};
}

constexpr ue8m0 ue8m0_by_arithmetic(float value, bool round_up) {
  const u32 size = bit_cast<u32>(value) & 0x7fffffff;
  if (size > 0x7f800000) return {ue8m0::kNan};
  if (size <= 1U << 22) return {0};
  return {static_cast<u8>(min_of((size + (round_up ? 0x7fffff : 0)) >> 23, 254U))};
}

}  // namespace detail

// To nearest even, and clamped to +-6. NaN becomes +6.
TILEPIPE_DEVICE e2m1x2 cvt_e2m1x2(float first, float second) {
#if TILEPIPE_GPU && __CUDA_ARCH__ >= 1000
  u16 pair;
  asm("{.reg .b8 byte; cvt.rn.satfinite.e2m1x2.f32 byte, %1, %2; cvt.u16.u8 %0, byte;}"
      : "=h"(pair)
      : "f"(second), "f"(first));
  return {static_cast<u8>(pair)};
#else
  return {
      static_cast<u8>(detail::e2m1_by_arithmetic(first) | detail::e2m1_by_arithmetic(second) << 4)};
#endif
}

// Exact.
template <class To> TILEPIPE_DEVICE Vector<To, 2> cvt(e2m1x2 pair) {
  static_assert(tilepipe::detail::kSame<To, f16>, "A pair of e2m1 widens to f16.");
#if TILEPIPE_GPU && __CUDA_ARCH__ >= 1000
  u32 wide;
  asm("{.reg .b8 byte; cvt.u8.u16 byte, %1; cvt.rn.f16x2.e2m1x2 %0, byte;}"
      : "=r"(wide)
      : "h"(static_cast<u16>(pair.bits)));
  return bit_cast<Vector<To, 2>>(wide);
#else
  return {{detail::f16_by_table(pair[0]), detail::f16_by_table(pair[1])}};
#endif
}

// The power of two at or above |value| if `RoundUp`, else at or below it, clamped to 2^+-127.
template <bool RoundUp> TILEPIPE_DEVICE ue8m0 cvt_ue8m0(float value) {
#if TILEPIPE_GPU && __CUDA_ARCH__ >= 1000
  using Name = detail::Spelled<detail::Text{} + (RoundUp ? "cvt.rp" : "cvt.rz")>;
  u16 pair;
  asm("%2.satfinite.ue8m0x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value), "C"(Name::kChars));
  return {static_cast<u8>(pair)};
#else
  return detail::ue8m0_by_arithmetic(value, RoundUp);
#endif
}

}  // namespace tilepipe::isa
