// The arithmetic of an FFT within one thread.
#pragma once

#include <tilepipe/ops/tile/device/numbers.h>

namespace tilepipe::detail {

// The Taylor coefficients of cos(u * pi / 2) and sin(u * pi / 2) in turn, from u^0 up.
template <class T, int Count> constexpr Vector<T, Count> quarter_turn_series() {
  Vector<T, Count> series{};
  double term = 1;
  for (int i = 0; i < Count; ++i) {
    series[i] = static_cast<T>(i / 2 % 2 == 0 ? term : -term);
    term *= 1.5707963267948966 / (i + 1);
  }
  return series;
}

// e^(-2 pi i k / N), for k from 0 to below N. A polynomial has no table to wait for, and the same
// bits on every backend.
template <class T, int N> TILEPIPE_DEVICE Complex<T> root_of_unity(int k) {
  constexpr int kTerms = kSame<T, float> ? 12 : 18;  // Enough for an eighth of a turn.
  constexpr Vector<T, kTerms> kSeries = quarter_turn_series<T, kTerms>();
  const int quarters = static_cast<int>(static_cast<u32>(8 * k + N) / (2 * N));
  const T u = static_cast<T>(4 * k - quarters * N) * (T{1} / N);  // Exact.
  const T square = isa::mul_rn(u, u);
  T cos = kSeries[kTerms - 2];
  T sin = kSeries[kTerms - 1];
  TILEPIPE_UNROLL
  for (int i = kTerms - 4; i >= 0; i -= 2) {
    cos = isa::fma_rn(cos, square, kSeries[i]);
    sin = isa::fma_rn(sin, square, kSeries[i + 1]);
  }
  sin = isa::mul_rn(sin, u);
  const Complex<T> root = quarters % 2 == 0 ? Complex<T>{cos, -sin} : Complex<T>{-sin, -cos};
  return (quarters & 2) == 0 ? root : Complex<T>{-root.re, -root.im};
}

// Multiplies x[r] by e^(-2 pi i k r / N). Each factor is at most one product of two exact roots,
// since a longer chain of products would lose accuracy.
template <int N, class T, int Radix>
TILEPIPE_DEVICE void twiddle(Vector<Complex<T>, Radix>& x, int k) {
  constexpr int kLow = min_of(Radix, 4);
  Complex<T> low[kLow] = {};
  TILEPIPE_UNROLL
  for (int r = 1; r < kLow; ++r) {
    low[r] = root_of_unity<T, N>(k * r);
    x[r] = x[r] * low[r];
  }
  TILEPIPE_UNROLL
  for (int first = kLow; first < Radix; first += kLow) {
    const Complex<T> high = root_of_unity<T, N>(k * first);
    TILEPIPE_UNROLL
    for (int r = 0; r < kLow; ++r) x[first + r] = x[first + r] * (r == 0 ? high : high * low[r]);
  }
}

inline constexpr int kLargestRadix = 32;

// z * e^(-2 pi i k / 32), for a constant k from 0 to 15.
template <class T> TILEPIPE_DEVICE Complex<T> rotated(Complex<T> z, int k) {
  // cos(j * pi / 16)
  constexpr double kCos[] = {1,
                             0.9807852804032304,
                             0.9238795325112867,
                             0.8314696123025452,
                             0.7071067811865476,
                             0.5555702330196022,
                             0.3826834323650898,
                             0.19509032201612828};
  if (k >= 8) z = {z.im, -z.re};
  if (k % 8 == 0) return z;
  return z * Complex<T>{static_cast<T>(kCos[k % 8]), static_cast<T>(-kCos[8 - k % 8])};
}

// The discrete Fourier transform of up to 32 values.
template <class T, int Radix>
TILEPIPE_DEVICE Vector<Complex<T>, Radix> dft(Vector<Complex<T>, Radix> x) {
  if constexpr (Radix > 1) {
    constexpr int kHalf = Radix / 2;
    Vector<Complex<T>, kHalf> even;
    Vector<Complex<T>, kHalf> odd;
    TILEPIPE_UNROLL
    for (int k = 0; k < kHalf; ++k) {
      even[k] = x[2 * k];
      odd[k] = x[2 * k + 1];
    }
    even = dft(even);
    odd = dft(odd);
    TILEPIPE_UNROLL
    for (int k = 0; k < kHalf; ++k) {
      const Complex<T> turned = rotated(odd[k], k * (kLargestRadix / Radix));
      x[k] = even[k] + turned;
      x[k + kHalf] = even[k] - turned;
    }
  }
  return x;
}

}  // namespace tilepipe::detail
