// Activation functions, as steps of an epilogue (steps.h) or to call on their own.
//
//   epilogue.write(apply_steps(outputs, p.bias, Gelu{}));
//
// They use only correctly rounded arithmetic, so a GPU and the simulator give the same bits. The
// hardware's approximate exp and reciprocal issue at an eighth of the rate, and would gain little.
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/runtime/isa/arithmetic.h>

namespace tilepipe {
namespace detail {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLargestExponent = 125;

// The coefficients come highest first.
template <class... Rest> TILEPIPE_DEVICE float polynomial(float x, float sum, Rest... rest) {
  ((sum = isa::fma_rn(sum, x, rest)), ...);
  return sum;
}

// 2^x within 2^-22 of its value, for |x| <= kLargestExponent.
TILEPIPE_DEVICE float exp2_of(float x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const float shifted = isa::add_rn(x, kRounder);
  const float fraction = isa::add_rn(x, -isa::add_rn(shifted, -kRounder));
  const float power = polynomial(fraction, 1.5403530e-4F, 1.3333558e-3F, 9.6181291e-3F,
                                 5.5504109e-2F, 0.24022651F, 0.69314718F, 1.0F);
  return bit_cast<float>(bit_cast<u32>(power) + (bit_cast<u32>(shifted) << 23));
}

// 1 / x within 2^-23 of its value, for x from 1 to 2^125, by Newton's method.
TILEPIPE_DEVICE float reciprocal_of(float x) {
  auto guess = bit_cast<float>(0x7ef311c7U - bit_cast<u32>(x));
  TILEPIPE_UNROLL
  for (int i = 0; i < 3; ++i) guess = isa::fma_rn(guess, isa::fma_rn(-x, guess, 1.0F), guess);
  return guess;
}

// 1 / (1 + 2^-x). NaN gives 1, and the callers then multiply by it.
TILEPIPE_DEVICE float logistic2(float x) {
  const float exponent = isa::max(-x, -kLargestExponent);
  // Outside the condition, or each element gets a branch of its own.
  const float value = reciprocal_of(isa::add_rn(1.0F, exp2_of(exponent)));
  return exponent > kLargestExponent ? 0.0F : value;
}

}  // namespace detail

// The function of `Activation::kNone`.
struct Unchanged {
  TILEPIPE_DEVICE float operator()(float x) const { return x; }
};

// NaN stays NaN.
struct Relu {
  TILEPIPE_DEVICE float operator()(float x) const { return x < 0 ? 0.0F : x; }
};

// x * sigmoid(x)
struct Silu {
  TILEPIPE_DEVICE float operator()(float x) const {
    return isa::mul_rn(x, detail::logistic2(isa::mul_rn(x, detail::kLog2E)));
  }
};

// x * Phi(x), with Phi within 2e-7 (Abramowitz and Stegun, formula 26.2.17).
struct Gelu {
  TILEPIPE_DEVICE float operator()(float x) const {
    constexpr float kNoTail = 13;
    const float size = -isa::max(-isa::abs(x), -kNoTail);
    const float t = detail::reciprocal_of(isa::fma_rn(0.2316419F, size, 1.0F));
    const float series = detail::polynomial(t, 0.53070271F, -0.72657601F, 0.71070687F, -0.14224837F,
                                            0.12741480F, 0.0F);
    const float bell = detail::exp2_of(isa::mul_rn(isa::mul_rn(size, size), -detail::kLog2E / 2));
    const float tail = size < kNoTail ? isa::mul_rn(series, bell) : 0.0F;
    return isa::mul_rn(x, x < 0 ? tail : isa::add_rn(1.0F, -tail));
  }
};

// The form with tanh, as in GPT-2: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))).
struct GeluTanh {
  TILEPIPE_DEVICE float operator()(float x) const {
    constexpr float kSlope = 1.59576912F * detail::kLog2E;
    const float factor = isa::fma_rn(isa::mul_rn(x, x), kSlope * 0.044715F, kSlope);
    return isa::mul_rn(x, detail::logistic2(isa::mul_rn(x, factor)));
  }
};

// A gate: activation(gate) * up.
template <class Function> struct Glu {
  TILEPIPE_DEVICE float operator()(float gate, float up) const {
    return isa::mul_rn(Function{}(gate), up);
  }
};

// The gate of gpt-oss: g * sigmoid(1.702 g) * (u + 1), with g at most `limit` and u within it.
struct ClampedSwiglu {
  float limit = 7;

  TILEPIPE_DEVICE float operator()(float gate, float up) const {
    const float g = gate > limit ? limit : gate;
    const float u = up > limit ? limit : up < -limit ? -limit : up;
    const float opened = detail::logistic2(isa::mul_rn(g, 1.702F * detail::kLog2E));
    return isa::mul_rn(isa::mul_rn(g, opened), isa::add_rn(u, 1.0F));
  }
};

// Those that the built-in products fuse. The C interface uses the numbers, so only append.
enum class Activation : u8 { kNone, kRelu, kGelu, kGeluTanh, kSilu, kClampedSwiglu };

// Each one's function, and the name that the command, C and Python know it by.
template <Activation Kind>
using ActivationFunction =
    detail::TypeAt<static_cast<int>(Kind), Unchanged, Relu, Gelu, GeluTanh, Silu, ClampedSwiglu>;
inline constexpr const char* kActivationNames[] = {"none",      "relu", "gelu",
                                                   "gelu_tanh", "silu", "clamped_swiglu"};
inline constexpr int kActivationCount = sizeof kActivationNames / sizeof kActivationNames[0];

}  // namespace tilepipe
