// Element types from tf32 down to fp4, with exact conversions, and `DType`, their run-time name.
//
//   constexpr e4m3 x = e4m3::from(0.3F);   // Nearest, ties to even
//   static_assert(x.to_float() == 0.3125F);
//
// These conversions are constexpr and give the GPU's bits. Inside a kernel use `isa::cvt`, which is
// one instruction.
#pragma once

#include <tilepipe/layout/base.h>
#include <tilepipe/layout/float_format.h>

namespace tilepipe {

// An element type as a value. `kDTypeOf` and `FloatOf` go between the two.
// clang-format off
enum class DType : u8 {
  kF64, kF32, kTf32, kF16, kBf16, kE4m3, kE5m2, kE3m2, kE2m3, kE2m1, kUe4m3, kUe8m0,
  kBool, kI8, kU8, kI16, kU16, kI32, kU32, kI64, kU64, kI4,
};
// clang-format on

// Bytes that one unpacked element takes. fp6, fp4 and i4 take a byte until they are packed.
constexpr int size_of(DType type) {
  if (type == DType::kF64 || type == DType::kI64 || type == DType::kU64) return 8;
  if (type == DType::kF32 || type == DType::kTf32) return 4;
  if (type == DType::kI32 || type == DType::kU32) return 4;
  if (type == DType::kF16 || type == DType::kBf16) return 2;
  return type == DType::kI16 || type == DType::kU16 ? 2 : 1;
}

// True of the scale types too.
constexpr bool is_float(DType type) { return type < DType::kBool; }

// The encoding of a float type other than ue8m0, which has no sign and no mantissa.
constexpr FloatFormat format_of(DType type) {
  using Specials = FloatFormat::Specials;
  switch (type) {
    case DType::kF64: return {11, 52};
    case DType::kF32: return {8, 23};
    case DType::kTf32: return {8, 10};
    case DType::kF16: return {5, 10};
    case DType::kBf16: return {8, 7};
    case DType::kE5m2: return {5, 2};
    case DType::kE4m3:
    case DType::kUe4m3: return {4, 3, Specials::kNanOnly};
    case DType::kE3m2: return {3, 2, Specials::kNone};
    case DType::kE2m3: return {2, 3, Specials::kNone};
    case DType::kE2m1: return {2, 1, Specials::kNone};
    default: return {};
  }
}

namespace detail {

// tf32 sits in the top 19 bits of its word.
constexpr int padding_bits(DType type) { return type == DType::kTf32 ? 13 : 0; }

constexpr FloatParts decode(DType type, u64 bits) {
  return format_of(type).decode(bits >> padding_bits(type));
}
constexpr u64 encode(DType type, FloatParts value, Narrowing how = {}) {
  return format_of(type).encode(value, how) << padding_bits(type);
}

}  // namespace detail

// A float narrower than f32. The default narrowing is the hardware's: to nearest even, with
// overflow to infinity in 16 bits and more, and clamped in 8 bits and fewer. NaN stays NaN, except
// in fp6 and fp4, where it becomes the largest value.
template <DType Type, class Bits> struct NarrowFloat {
  static constexpr DType kType = Type;
  Bits bits;

  // Takes a double so that both float and double are rounded once.
  static constexpr NarrowFloat from(double value, Narrowing how = {.saturate = sizeof(Bits) == 1}) {
    FloatParts parts = detail::decode(DType::kF64, bit_cast<u64>(value));
    if (Type == DType::kUe4m3) parts.negative = false;
    return {static_cast<Bits>(detail::encode(Type, parts, how))};
  }
  constexpr float to_float() const {
    if constexpr (Type == DType::kBf16) return bit_cast<float>(u32{bits} << 16);
    const u64 wide = detail::encode(DType::kF32, detail::decode(Type, bits));
    return bit_cast<float>(static_cast<u32>(wide));
  }
};

// eXmY has X bits of exponent and Y of mantissa. ue4m3 is e4m3 with no sign, the scale of NVFP4.
using tf32 = NarrowFloat<DType::kTf32, u32>;
using f16 = NarrowFloat<DType::kF16, u16>;
using bf16 = NarrowFloat<DType::kBf16, u16>;
using e4m3 = NarrowFloat<DType::kE4m3, u8>;
using e5m2 = NarrowFloat<DType::kE5m2, u8>;
using e3m2 = NarrowFloat<DType::kE3m2, u8>;
using e2m3 = NarrowFloat<DType::kE2m3, u8>;
using e2m1 = NarrowFloat<DType::kE2m1, u8>;
using ue4m3 = NarrowFloat<DType::kUe4m3, u8>;

// A power of two from 2^-127 to 2^127, or NaN: the scale of the MX formats.
struct ue8m0 {
  static constexpr DType kType = DType::kUe8m0;
  static constexpr u8 kNan = 0xff;
  u8 bits;

  // 2^exponent, with the exponent clamped to that range.
  static constexpr ue8m0 from_exponent(int exponent) {
    return {static_cast<u8>(min_of(max_of(exponent, -127), 127) + 127)};
  }
  constexpr float to_float() const {
    if (bits == kNan) return bit_cast<float>(0x7fffffffU);
    return bit_cast<float>(bits == 0 ? 1U << 22 : u32{bits} << 23);
  }
};

// Two fp4 values in a byte, the even element in the low nibble.
struct e2m1x2 {
  u8 bits;

  static constexpr e2m1x2 pack(e2m1 even, e2m1 odd) {
    return {static_cast<u8>(even.bits | odd.bits << 4)};
  }
  constexpr e2m1 operator[](int i) const { return {static_cast<u8>(bits >> (4 * i) & 0xf)}; }
};

// The `DType` of an element type. A type of your own gives it as a member `kType`.
template <class T> inline constexpr DType kDTypeOf = T::kType;
template <class T> inline constexpr DType kDTypeOf<const T> = kDTypeOf<T>;
template <> inline constexpr DType kDTypeOf<double> = DType::kF64;
template <> inline constexpr DType kDTypeOf<float> = DType::kF32;
template <> inline constexpr DType kDTypeOf<i8> = DType::kI8;
template <> inline constexpr DType kDTypeOf<u8> = DType::kU8;
template <> inline constexpr DType kDTypeOf<u16> = DType::kU16;
template <> inline constexpr DType kDTypeOf<i32> = DType::kI32;
template <> inline constexpr DType kDTypeOf<u32> = DType::kU32;
template <> inline constexpr DType kDTypeOf<i64> = DType::kI64;
template <> inline constexpr DType kDTypeOf<u64> = DType::kU64;

// The type that a kernel's configuration names: f32 or a narrower float with a sign.
template <DType Type>
using FloatOf =
    detail::Select<Type == DType::kF32, float,
                   NarrowFloat<Type, detail::Select<size_of(Type) == 4, u32,
                                                    detail::Select<size_of(Type) == 2, u16, u8>>>>;

}  // namespace tilepipe
