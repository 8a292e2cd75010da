// The operations of an atomic, on values: the same bits on every backend and under every option.
//
//   bf16 sum = isa::combine<Combine::kAdd>(a, b);
#pragma once

#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/cvt.h>

namespace tilepipe {

// In a minimum or a maximum of floats, NaN loses to any number and -0 is less than +0. So neither
// depends on the order of its operands.
enum class Combine : u8 { kAdd, kMin, kMax, kAnd, kOr, kXor };

namespace isa {
namespace detail {

template <class T>
using BitsOf = tilepipe::detail::Select<sizeof(T) == 8, u64,
                                        tilepipe::detail::Select<sizeof(T) == 4, u32, u16>>;

template <class T> inline constexpr BitsOf<T> kSignBit = BitsOf<T>{1} << (8 * sizeof(T) - 1);

// On the bits, since fast math would compare subnormals as zeros.
template <Combine Op, class T> constexpr T float_extreme(T a, T b) {
  constexpr u64 kSign = kSignBit<T>;
  constexpr u64 kInfinity = format_of(kDTypeOf<T>).infinity();
  const auto magnitude = [](T x) { return bit_cast<BitsOf<T>>(x) & (kSign - 1); };
  const auto rank = [&](T x) {
    return (bit_cast<BitsOf<T>>(x) & kSign) != 0 ? kSign - 1 - magnitude(x) : kSign + magnitude(x);
  };
  if ((magnitude(a) > kInfinity) != (magnitude(b) > kInfinity))
    return magnitude(a) > kInfinity ? b : a;
  return (rank(a) < rank(b)) == (Op == Combine::kMin) ? a : b;
}

}  // namespace detail

// Floats round to nearest even in their own type, and integers wrap.
template <Combine Op, class T> TILEPIPE_DEVICE T combine(T a, T b) {
  constexpr bool kFloat = is_float(kDTypeOf<T>);
  static_assert(sizeof(T) >= (kFloat ? 2 : 4) && kDTypeOf<T> != DType::kTf32,
                "Atomics take floats of 16, 32 or 64 bits, and integers of 32 or 64.");
  static_assert(!kFloat || Op <= Combine::kMax, "And, or and xor take integers.");
  using Bits = detail::BitsOf<T>;
  if constexpr (kFloat && Op != Combine::kAdd) {
    return detail::float_extreme<Op>(a, b);
  } else if constexpr (kFloat && sizeof(T) == 8) {
    return a + b;
  } else if constexpr (kFloat && sizeof(T) == 4) {
    return add_rn(a, b);
  } else if constexpr (kFloat) {
    // f32 has over twice the digits, so rounding twice is the same as rounding once.
    return cvt<T>(add_rn(cvt<float>(a), cvt<float>(b)));
  } else if constexpr (Op == Combine::kAdd) {
    return static_cast<T>(static_cast<Bits>(a) + static_cast<Bits>(b));
  } else if constexpr (Op <= Combine::kMax) {
    return Op == Combine::kMin ? min_of(a, b) : max_of(a, b);
  } else {
    return Op == Combine::kAnd ? a & b : Op == Combine::kOr ? a | b : a ^ b;
  }
}

// Minus the value.
template <class T> constexpr T negate(T value) {
  using Bits = detail::BitsOf<T>;
  const auto bits = bit_cast<Bits>(value);
  return bit_cast<T>(
      static_cast<Bits>(is_float(kDTypeOf<T>) ? bits ^ detail::kSignBit<T> : 0 - bits));
}

}  // namespace isa
}  // namespace tilepipe
