// `Complex`, and the conversions between a tile's elements and the type that they are computed in.
// The arithmetic is spelled out, so no compile option changes its bits.
#pragma once

#include <tilepipe/runtime/isa/cvt.h>
#include <tilepipe/runtime/isa/wide_arithmetic.h>

namespace tilepipe {
namespace detail {

template <class T> inline constexpr bool kReal = kSame<T, float> || kSame<T, double>;
template <class T>
inline constexpr bool kNarrow = kSame<T, f16> || kSame<T, bf16> || kSame<T, tf32>;

// What arithmetic on T is done in.
template <class T> using Wide = Select<kNarrow<T>, float, T>;

template <class To, class From> TILEPIPE_DEVICE To cast_to(From value) {
  if constexpr (kSame<To, From>) {
    return value;
  } else if constexpr (kSame<From, tf32>) {
    return cast_to<To>(bit_cast<float>(value));
  } else if constexpr (kNarrow<From>) {
    return cast_to<To>(isa::cvt<float>(value));
  } else if constexpr (kNarrow<To>) {
    return isa::cvt<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

template <class T> TILEPIPE_DEVICE T sum_of(T a, T b) {
  if constexpr (kReal<T>) {
    return isa::add_rn(a, b);
  } else {
    return static_cast<T>(a + b);
  }
}

}  // namespace detail

// An element of a tile, as the FFTs take it.
template <class T> struct alignas(2 * sizeof(T)) Complex {
  static_assert(detail::kReal<T>, "A complex number's parts are float or double.");
  T re;
  T im;

  TILEPIPE_DEVICE friend Complex operator+(Complex a, Complex b) {
    return {isa::add_rn(a.re, b.re), isa::add_rn(a.im, b.im)};
  }
  TILEPIPE_DEVICE friend Complex operator-(Complex a, Complex b) {
    return {isa::add_rn(a.re, -b.re), isa::add_rn(a.im, -b.im)};
  }
  TILEPIPE_DEVICE friend Complex operator*(Complex a, Complex b) {
    return {isa::fma_rn(a.re, b.re, -isa::mul_rn(a.im, b.im)),
            isa::fma_rn(a.re, b.im, isa::mul_rn(a.im, b.re))};
  }
  TILEPIPE_DEVICE friend Complex operator*(Complex a, T b) {
    return {isa::mul_rn(a.re, b), isa::mul_rn(a.im, b)};
  }
  TILEPIPE_DEVICE friend Complex conj(Complex a) { return {a.re, -a.im}; }
};

namespace detail {

template <class T> struct PartOf : Identity<T> {};
template <class T> struct PartOf<Complex<T>> : Identity<T> {};
// T itself, or the type of a complex number's parts.
template <class T> using Part = typename PartOf<T>::Type;

}  // namespace detail
}  // namespace tilepipe
