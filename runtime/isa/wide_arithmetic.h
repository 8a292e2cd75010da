// What arithmetic.h has for f32, for f64; square roots in both; and shuffles of wider values. The
// rounding is spelled out, so numbers have the same bits on every backend. An f64 NaN may not.
#pragma once

#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe::isa {

#if TILEPIPE_GPU
TILEPIPE_DEVICE double add_rn(double a, double b) { return __dadd_rn(a, b); }
TILEPIPE_DEVICE double mul_rn(double a, double b) { return __dmul_rn(a, b); }
TILEPIPE_DEVICE double div_rn(double a, double b) { return __ddiv_rn(a, b); }
TILEPIPE_DEVICE double fma_rn(double a, double b, double c) { return __fma_rn(a, b, c); }
TILEPIPE_DEVICE double sqrt_rn(double a) { return __dsqrt_rn(a); }
// Not the intrinsic, which flushes subnormals under fast math.
TILEPIPE_DEVICE float sqrt_rn(float a) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(a));
  return a;
}
#else
// a + b in f64, rounded to nearest even.
inline double add_rn(double a, double b) { return a + b; }
// As a fused product, which the host's compiler cannot contract with a later sum.
inline double mul_rn(double a, double b) { return __builtin_fma(a, b, -0.0); }
inline double div_rn(double a, double b) { return a / b; }
inline double fma_rn(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double sqrt_rn(double a) { return __builtin_sqrt(a); }
inline float sqrt_rn(float a) { return detail::with_gpu_nan(__builtin_sqrtf(a)); }
#endif

// `shfl` for a value of any number of 32-bit words.
template <class T> TILEPIPE_DEVICE T shfl_wide(T value, int source_lane, Site site = Site::here()) {
  static_assert(sizeof(T) % 4 == 0, "A shuffle moves whole 32-bit words.");
  constexpr int kWords = sizeof(T) / 4;
  auto words = bit_cast<Vector<u32, kWords>>(value);
  TILEPIPE_UNROLL
  for (int i = 0; i < kWords; ++i) words[i] = shfl(words[i], source_lane, site);
  return bit_cast<T>(words);
}

}  // namespace tilepipe::isa
