// f32 arithmetic with its rounding spelled out. No compiler option fuses, flushes or approximates
// these, so they give the same bits on every backend, NaN included.
#pragma once

#include <tilepipe/runtime/isa/backend.h>

namespace tilepipe::isa {

#if TILEPIPE_GPU
TILEPIPE_DEVICE float add_rn(float a, float b) {
  float d;
  asm("add.rn.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
// a - b, rounded to nearest even.
TILEPIPE_DEVICE float sub_rn(float a, float b) {
  float d;
  asm("sub.rn.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
TILEPIPE_DEVICE float mul_rn(float a, float b) {
  float d;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
TILEPIPE_DEVICE float div_rn(float a, float b) {
  float d;
  asm("div.rn.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
TILEPIPE_DEVICE float fma_rn(float a, float b, float c) {
  float d;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(d) : "f"(a), "f"(b), "f"(c));
  return d;
}
TILEPIPE_DEVICE float max(float a, float b) {
  float d;
  asm("max.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
// The lesser. A NaN loses to a number, and -0 is less than +0.
TILEPIPE_DEVICE float min(float a, float b) {
  float d;
  asm("min.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
TILEPIPE_DEVICE float abs(float a) {
  float d;
  asm("abs.f32 %0, %1;" : "=f"(d) : "f"(a));
  return d;
}
#else
namespace detail {
inline float with_gpu_nan(float x) {
  return __builtin_isnan(x) != 0 ? bit_cast<float>(0x7fffffff) : x;
}
}  // namespace detail

// a + b, rounded to nearest even.
inline float add_rn(float a, float b) { return detail::with_gpu_nan(a + b); }
// a - b, rounded to nearest even.
inline float sub_rn(float a, float b) { return detail::with_gpu_nan(a - b); }
inline float mul_rn(float a, float b) {
  u32 bits = bit_cast<u32>(detail::with_gpu_nan(a * b));
  asm("" : "+r"(bits));  // Hides the product, which `fuse_fp` could fuse into a later sum.
  return bit_cast<float>(bits);
}
inline float div_rn(float a, float b) { return detail::with_gpu_nan(a / b); }
inline float fma_rn(float a, float b, float c) {
  return detail::with_gpu_nan(__builtin_fmaf(a, b, c));
}
// A NaN loses to a number, and -0 to +0.
inline float max(float a, float b) {
  if (a == b) return bit_cast<float>(bit_cast<u32>(a) & bit_cast<u32>(b));
  return detail::with_gpu_nan(a > b || __builtin_isnan(b) != 0 ? a : b);
}
// The lesser. A NaN loses to a number, and -0 is less than +0.
inline float min(float a, float b) {
  if (a == b) return bit_cast<float>(bit_cast<u32>(a) | bit_cast<u32>(b));
  return detail::with_gpu_nan(a < b || __builtin_isnan(b) != 0 ? a : b);
}
inline float abs(float a) { return detail::with_gpu_nan(__builtin_fabsf(a)); }
#endif

}  // namespace tilepipe::isa
