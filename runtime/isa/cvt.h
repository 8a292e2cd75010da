// Conversions, one instruction each.
//
//   Vector<bf16, 2> pair = isa::cvt<bf16>(first, second);
//   float x = isa::cvt<float>(pair[0]);
//
// Pairs are in memory order, unlike PTX, whose first source is the high half.
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/ptx_text.h>

namespace tilepipe::isa {
namespace detail {

// Hopper has only saturating conversions to fp8.
template <class To> inline constexpr Narrowing kDefaultNarrowing{.saturate = sizeof(To) == 1};

// The simulator could round in any way, so this keeps it from running what no GPU would compile.
template <class To, Narrowing How> constexpr void check_narrowing() {
  constexpr DType kTo = To::kType;
  constexpr bool kAway = How.rounding == Rounding::kNearestAway;
  if constexpr (kTo == DType::kTf32) {
    static_assert(kAway ? !How.relu : !How.saturate,
                  "Hopper converts to tf32 with saturation only when ties round away, and with "
                  "relu only when they do not.");
  } else if constexpr (sizeof(To) == 2) {
    static_assert(!kAway, "A 16-bit float rounds to nearest even or toward zero.");
  } else {
    static_assert(kTo == DType::kE4m3 || kTo == DType::kE5m2,
                  "Hopper converts only to e4m3 and e5m2 among the floats of a byte or less.");
    static_assert(How.rounding == Rounding::kNearestEven && How.saturate,
                  "A conversion to fp8 rounds to nearest even and saturates.");
  }
}

constexpr Text cvt_name(Narrowing how, DType to, bool pair, const char* from) {
  const char* const roundings[] = {".rn", ".rna", ".rz"};
  return Text{} + "cvt" + roundings[static_cast<int>(how.rounding)] +
         (how.saturate ? ".satfinite" : "") + (how.relu ? ".relu" : "") + to +
         (pair ? "x2." : ".") + from;
}

template <class To, class From> constexpr To convert(From from, Narrowing how) {
  u64 bits = 0;
  if constexpr (tilepipe::detail::kSame<From, float>) {
    bits = bit_cast<u32>(from);
  } else {
    bits = from.bits;
  }
  const FloatParts value = tilepipe::detail::decode(kDTypeOf<From>, bits);
  return {static_cast<decltype(To::bits)>(tilepipe::detail::encode(To::kType, value, how))};
}

}  // namespace detail

// f32 to tf32, bf16 or f16. To f32 it does nothing, for the sake of generic code.
template <class To, Narrowing How = Narrowing{}> TILEPIPE_DEVICE To cvt(float value) {
  if constexpr (tilepipe::detail::kSame<To, float>) {
    return value;
  } else {
    static_assert(sizeof(To) >= 2, "fp8 values convert in pairs: call cvt(first, second).");
    detail::check_narrowing<To, How>();
    To result{};
#if TILEPIPE_GPU
    using Name = detail::Spelled<detail::cvt_name(How, To::kType, false, "f32")>;
    if constexpr (sizeof(To) == 4) {
      asm("%2 %0, %1;" : "=r"(result.bits) : "f"(value), "C"(Name::kChars));
    } else {
      asm("%2 %0, %1;" : "=h"(result.bits) : "f"(value), "C"(Name::kChars));
    }
#else
    result = detail::convert<To>(value, How);
    // The card rounds ties away by adding and masking, which leaves a NaN's upper bits as they are.
    if constexpr (sizeof(To) == 4 && How.rounding == Rounding::kNearestAway) {
      if (__builtin_isnan(value) != 0) result.bits = bit_cast<u32>(value) >> 13 << 13;
    }
#endif
    return result;
  }
}

// Two f32 to bf16, f16, e4m3 or e5m2.
template <class To, Narrowing How = detail::kDefaultNarrowing<To>>
TILEPIPE_DEVICE Vector<To, 2> cvt(float first, float second) {
  if constexpr (tilepipe::detail::kSame<To, float>) {
    return {{first, second}};
  } else {
    static_assert(sizeof(To) <= 2, "tf32 values convert one at a time: call cvt(value).");
    detail::check_narrowing<To, How>();
#if TILEPIPE_GPU
    using Name = detail::Spelled<detail::cvt_name(How, To::kType, true, "f32")>;
    tilepipe::detail::Select<sizeof(To) == 2, u32, u16> pair;
    if constexpr (sizeof(To) == 2) {
      asm("%3 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first), "C"(Name::kChars));
    } else {
      asm("%3 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first), "C"(Name::kChars));
    }
    return bit_cast<Vector<To, 2>>(pair);
#else
    return {{detail::convert<To>(first, How), detail::convert<To>(second, How)}};
#endif
  }
}

// bf16 or f16 to f32.
template <class To, DType From> TILEPIPE_DEVICE To cvt(NarrowFloat<From, u16> value) {
  static_assert(tilepipe::detail::kSame<To, float>, "A 16-bit float widens to float.");
#if TILEPIPE_GPU
  if constexpr (From == DType::kF16) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
  } else {
    return value.to_float();
  }
#else
  return value.to_float();
#endif
}

// A pair of f16 to fp8, or of fp8 to f16.
template <class To, class From> TILEPIPE_DEVICE Vector<To, 2> cvt(Vector<From, 2> pair) {
  static_assert(
      sizeof(To) + sizeof(From) == 3 && (To::kType == DType::kF16 || From::kType == DType::kF16),
      "Pairs convert between f16 and fp8.");
  constexpr Narrowing kHow = detail::kDefaultNarrowing<To>;
  using Byte = tilepipe::detail::Select<sizeof(To) == 1, To, From>;
  detail::check_narrowing<Byte, Narrowing{.saturate = true}>();
#if TILEPIPE_GPU
  using Name =
      detail::Spelled<detail::cvt_name(kHow, To::kType, true, detail::ptx_name(From::kType)) +
                      "x2">;
  tilepipe::detail::Select<sizeof(To) == 2, u32, u16> result;
  if constexpr (sizeof(To) == 2) {
    asm("%2 %0, %1;" : "=r"(result) : "h"(bit_cast<u16>(pair)), "C"(Name::kChars));
  } else {
    asm("%2 %0, %1;" : "=h"(result) : "r"(bit_cast<u32>(pair)), "C"(Name::kChars));
  }
  return bit_cast<Vector<To, 2>>(result);
#else
  return {{detail::convert<To>(pair[0], kHow), detail::convert<To>(pair[1], kHow)}};
#endif
}

// f32 to i8 or i32, clamped to the type's range. NaN gives 0.
template <class To, Rounding How = Rounding::kNearestEven>
TILEPIPE_DEVICE To cvt_to_integer(float value) {
  static_assert(tilepipe::detail::kSame<To, i8> || tilepipe::detail::kSame<To, i32>,
                "The integer is i8 or i32.");
  static_assert(How != Rounding::kNearestAway, "Integers round to nearest even or toward zero.");
#if TILEPIPE_GPU
  using Name =
      detail::Spelled<detail::Text{} + (How == Rounding::kTowardZero ? "cvt.rzi" : "cvt.rni") +
                      kDTypeOf<To> + ".f32">;
  i32 result;
  asm("%2 %0, %1;" : "=r"(result) : "f"(value), "C"(Name::kChars));
  return static_cast<To>(result);
#else
  if (__builtin_isnan(value) != 0) return 0;
  constexpr double kLimit = sizeof(To) == 1 ? 0x1p7 : 0x1p31;
  const double whole =
      How == Rounding::kTowardZero ? __builtin_trunc(value) : __builtin_rint(value);
  return static_cast<To>(min_of(max_of(whole, -kLimit), kLimit - 1));
#endif
}

}  // namespace tilepipe::isa
