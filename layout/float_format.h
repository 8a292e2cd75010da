// Binary floating-point formats as values, with exact decoding and rounding in integer arithmetic.
// The element types, the simulator's conversions and its tensor cores all round through here.
//
//   FloatParts x = format_of(DType::kF32).decode(bit_cast<u32>(500.0F));
//   u64 code = format_of(DType::kE4m3).encode(x);  // 0x7e, which is 448
#pragma once

#include <tilepipe/layout/base.h>

namespace tilepipe {

// The two nearest modes differ in where a tie goes: to the even code, or away from zero.
enum class Rounding : u8 { kNearestEven, kNearestAway, kTowardZero };

// How a value becomes a narrower one, in the terms of PTX's `cvt`.
struct Narrowing {
  Rounding rounding = Rounding::kNearestEven;
  bool saturate = false;  // Overflow and infinity become the largest finite value.
  bool relu = false;      // Negative values, and -0, become +0.
};

// A decoded number. A finite one is significand * 2^(exponent - point). Subnormals keep their
// format's least exponent, as tensor cores see them.
struct FloatParts {
  enum class Kind : u8 { kFinite, kInfinite, kNan };

  Kind kind = Kind::kFinite;
  bool negative = false;
  int exponent = 0;
  int point = 0;
  u64 significand = 0;

  constexpr bool is_nan() const { return kind == Kind::kNan; }
  constexpr bool is_infinite() const { return kind == Kind::kInfinite; }
  constexpr bool is_zero() const { return kind == Kind::kFinite && significand == 0; }
};

// A sign, a biased exponent and a mantissa, with subnormals.
struct FloatFormat {
  // IEEE's infinities and NaNs; one NaN of each sign and no infinity, as in e4m3; or neither.
  enum class Specials : u8 { kIeee, kNanOnly, kNone };

  int exponent_bits = 0;
  int mantissa_bits = 0;
  Specials specials = Specials::kIeee;

  constexpr int bits() const { return 1 + exponent_bits + mantissa_bits; }  // With the sign.
  // Of the normal numbers.
  constexpr int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  // The sign's bit in a code.
  constexpr u64 sign_mask() const { return u64{1} << (bits() - 1); }
  // The one NaN that the GPU produces. In a format without NaN it is the largest value.
  constexpr u64 nan() const { return sign_mask() - 1; }
  // The code of +infinity, for `kIeee` only.
  constexpr u64 infinity() const { return nan() >> mantissa_bits << mantissa_bits; }
  // The code of the largest finite value.
  constexpr u64 largest() const {
    if (specials == Specials::kIeee) return infinity() - 1;
    return specials == Specials::kNanOnly ? nan() - 1 : nan();
  }

  constexpr FloatParts decode(u64 code) const {
    const u64 magnitude = code & nan();
    const u64 leading_one = u64{1} << mantissa_bits;
    const int field = static_cast<int>(magnitude >> mantissa_bits);
    FloatParts parts{.negative = (code & sign_mask()) != 0,
                     .exponent = least_exponent() + max_of(field - 1, 0),
                     .point = mantissa_bits,
                     .significand = magnitude % leading_one + (field > 0 ? leading_one : 0)};
    if (magnitude > largest()) {
      const bool infinite = specials == Specials::kIeee && magnitude == infinity();
      parts.kind = infinite ? FloatParts::Kind::kInfinite : FloatParts::Kind::kNan;
    }
    return parts;
  }

  // Formats without an infinity always saturate.
  constexpr u64 encode(FloatParts value, Narrowing how = {}) const {
    if (value.is_nan()) return nan();
    if (how.relu && value.negative) return 0;
    u64 magnitude = value.is_infinite() ? ~u64{0} : round(value, how.rounding);
    if (magnitude > largest()) {
      const bool cut = how.rounding == Rounding::kTowardZero && !value.is_infinite();
      magnitude = how.saturate || cut || specials != Specials::kIeee ? largest() : infinity();
    }
    return magnitude | (value.negative ? sign_mask() : 0);
  }

  // The code of a finite value's magnitude, which on overflow is above `largest()`. The
  // significand must be below 2^62.
  constexpr u64 round(FloatParts value, Rounding rounding) const {
    if (value.significand == 0) return 0;
    const int unit = value.exponent - value.point;
    const int exponent = max_of(unit + detail::floor_log2(value.significand), least_exponent());
    const int dropped = exponent - mantissa_bits - unit;
    if (dropped > 62) return 0;
    u64 kept = dropped > 0 ? value.significand >> dropped : value.significand << -dropped;
    if (dropped > 0 && rounding != Rounding::kTowardZero) {
      const u64 twice_rest = 2 * (value.significand - (kept << dropped));
      const u64 step = u64{1} << dropped;
      const bool tie_goes_up = rounding == Rounding::kNearestAway || kept % 2 == 1;
      if (twice_rest > step || (twice_rest == step && tie_goes_up)) ++kept;
    }
    // The leading one, or a carry out of the mantissa, lands in the exponent field.
    return (static_cast<u64>(exponent - least_exponent()) << mantissa_bits) + kept;
  }

  friend constexpr bool operator==(FloatFormat, FloatFormat) = default;
};

}  // namespace tilepipe
