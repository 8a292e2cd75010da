// The fast approximate functions. Their bits are not documented, so the simulator gives the
// correctly rounded value instead, and a GPU may differ from it by the bound that PTX states.
#pragma once

#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/backend.h>

namespace tilepipe::isa {

#if !TILEPIPE_GPU
namespace detail {
inline float flushed(double x) {
  const auto rounded = static_cast<float>(x);
  return __builtin_fabsf(rounded) < 0x1p-126F ? __builtin_copysignf(0, rounded)
                                              : with_gpu_nan(rounded);
}
}  // namespace detail
#endif

// 2^x within 2 ulp. Subnormal results are 0.
TILEPIPE_DEVICE float ex2_approx(float x) {
#if TILEPIPE_GPU
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return detail::flushed(__builtin_exp2(x));
#endif
}

// log2(x) within 2^-22: absolute for x between 0.5 and 2, and else relative. Subnormals are 0.
TILEPIPE_DEVICE float lg2_approx(float x) {
#if TILEPIPE_GPU
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return detail::flushed(__builtin_log2(detail::flushed(x)));
#endif
}

// 1 / x within 1 ulp. Subnormals are 0.
TILEPIPE_DEVICE float rcp_approx(float x) {
#if TILEPIPE_GPU
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return detail::flushed(1.0 / detail::flushed(x));
#endif
}

// sqrt(x) within 2^-23 of its value. Subnormals are 0.
TILEPIPE_DEVICE float sqrt_approx(float x) {
#if TILEPIPE_GPU
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return detail::flushed(__builtin_sqrt(detail::flushed(x)));
#endif
}

// 1 / sqrt(x) within 2^-22.9 of its value. Subnormals are 0.
TILEPIPE_DEVICE float rsqrt_approx(float x) {
#if TILEPIPE_GPU
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return detail::flushed(1.0 / __builtin_sqrt(detail::flushed(x)));
#endif
}

// Within 2^-11 of its value.
TILEPIPE_DEVICE float tanh_approx(float x) {
#if TILEPIPE_GPU
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return detail::with_gpu_nan(static_cast<float>(__builtin_tanh(x)));
#endif
}

}  // namespace tilepipe::isa
