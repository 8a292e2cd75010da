// Every code of every narrow type, against the formats' definitions in double arithmetic.
#include <cmath>
#include <limits>
#include <random>

#include <tilepipe/layout/element_types.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Definition {
  int mantissa_bits;
  int bias;
  u32 sign;
  double largest;
  double least;

  double value(u32 code) const {
    const int field = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
    return field == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, field - bias);
  }
};

// Returns the largest finite code.
template <class T> u32 check_finite_codes(const Definition& format) {
  const auto decoded = [](u32 code) { return T{static_cast<decltype(T::bits)>(code)}.to_float(); };
  CHECK_EQ(format.value(1), format.least);
  u32 code = 0;
  for (;; ++code) {
    const double value = format.value(code);
    const bool exact = decoded(code) == value && decoded(code | format.sign) == -value &&
                       T::from(value).bits == code && T::from(-value).bits == (code | format.sign);
    if (!exact) FAIL("code ", code, " does not stand for ", value);
    if (value >= format.largest) break;
    const double tie = (value + format.value(code + 1)) / 2;
    const bool rounded = T::from(tie).bits == code + code % 2 &&
                         T::from(std::nextafter(tie, 0)).bits == code &&
                         T::from(std::nextafter(tie, kInfinity)).bits == code + 1 &&
                         T::from(tie, {Rounding::kNearestAway}).bits == code + 1 &&
                         T::from(tie, {Rounding::kTowardZero}).bits == code;
    if (!rounded) FAIL("values around ", tie, " round wrongly");
  }
  CHECK_EQ(format.value(code), format.largest);
  CHECK(std::signbit(decoded(format.sign)));
  CHECK_EQ(T::from(-std::numeric_limits<double>::denorm_min()).bits, format.sign);
  return code;
}

template <class T> void check_clamping_type(const Definition& format, bool has_nan) {
  const u32 top = check_finite_codes<T>(format);
  for (const double large : {format.largest * 1.01, format.largest * 2, 1e300, kInfinity}) {
    CHECK_EQ(T::from(large).bits, top);
    CHECK_EQ(T::from(-large).bits, top | format.sign);
  }
  for (const double nan : {kNan, -kNan}) CHECK_EQ(T::from(nan).bits, has_nan ? 0x7f : top);
}

template <class T> void check_overflowing_type(const Definition& format) {
  const u32 top = check_finite_codes<T>(format);
  const double tie = (format.largest + format.value(top + 1)) / 2;
  CHECK_EQ(T::from(std::nextafter(tie, 0)).bits, top);
  CHECK_EQ(T::from(tie).to_float(), kInfinity);
  CHECK_EQ(T::from(-kInfinity).to_float(), -kInfinity);
  CHECK_EQ(T::from(kInfinity, {.saturate = true}).bits, top);
  CHECK_EQ(T::from(1e300, {Rounding::kTowardZero}).bits, top);
  CHECK_EQ(T::from(-1, {.relu = true}).bits, 0);
  CHECK(std::isnan(T::from(kNan).to_float()));
}

TEST_CASE("types of 8 bits and fewer round to nearest even, keep -0 and clamp") {
  check_clamping_type<e4m3>({3, 7, 0x80, 448, 0x1p-9}, true);
  check_clamping_type<e5m2>({2, 15, 0x80, 57344, 0x1p-16}, true);
  check_clamping_type<e2m3>({3, 1, 0x20, 7.5, 0.125}, false);
  check_clamping_type<e3m2>({2, 3, 0x20, 28, 0.0625}, false);
  check_clamping_type<e2m1>({1, 1, 0x8, 6, 0.5}, false);
}

TEST_CASE("16-bit types round to nearest even and overflow to infinity") {
  check_overflowing_type<f16>({10, 15, 0x8000, 65504, 0x1p-24});
  check_overflowing_type<bf16>({7, 127, 0x8000, 0x1.fep127, 0x1p-133});
}

TEST_CASE("fp8 has its own special codes") {
  for (const u8 code : {u8{0x7f}, u8{0xff}}) CHECK(std::isnan(e4m3{code}.to_float()));
  CHECK_EQ(e5m2{0x7c}.to_float(), kInfinity);
  CHECK_EQ(e5m2{0xfc}.to_float(), -kInfinity);
  for (const int code : {0x7d, 0x7e, 0x7f, 0xfd, 0xfe, 0xff}) {
    CHECK(std::isnan(e5m2{static_cast<u8>(code)}.to_float()));
  }
}

TEST_CASE("scale types have no sign") {
  for (u8 code = 0; code < 0x7f; ++code) {
    CHECK_EQ(ue4m3{code}.to_float(), e4m3{code}.to_float());
    CHECK_EQ(ue4m3::from(-e4m3{code}.to_float()).bits, code);
  }
  CHECK_EQ(ue4m3::from(kNan).bits, 0x7f);
  for (u8 code = 0; code < 0xff; ++code) {
    CHECK_EQ(ue8m0{code}.to_float(), std::ldexp(1.0, code - 127));
    CHECK_EQ(ue8m0::from_exponent(code - 127).bits, code);
  }
  CHECK(std::isnan(ue8m0{0xff}.to_float()));
  CHECK_EQ(ue8m0::from_exponent(-1000).bits, 0);
  CHECK_EQ(ue8m0::from_exponent(1000).bits, 0xfe);
}

TEST_CASE("the even fp4 element is the low nibble") {
  constexpr e2m1x2 kPair = e2m1x2::pack(e2m1::from(1.5), e2m1::from(-6));
  CHECK_EQ(kPair.bits, 0xf3);
  CHECK_EQ(kPair[0].to_float(), 1.5F);
  CHECK_EQ(kPair[1].to_float(), -6.0F);
}

TEST_CASE("tf32 keeps the top 19 bits of its word, and rounds once") {
  CHECK_EQ(tf32::from(1 + 0x1p-10).bits, 0x3f802000);
  CHECK_EQ(tf32::from(1 + 0x1p-11).to_float(), 1);
  CHECK_EQ(tf32::from(1 + 0x1p-11 + 0x1p-40).to_float(), 1 + 0x1p-10);
}

TEST_CASE("narrowing to f32 agrees with the host, subnormals included") {
  std::mt19937_64 engine(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const int exponent = static_cast<int>(engine() % 290) - 215;
    const double value = std::ldexp(static_cast<double>(engine() >> 11), exponent);
    const FloatParts parts = format_of(DType::kF64).decode(bit_cast<u64>(value));
    CHECK_EQ(format_of(DType::kF32).encode(parts), bit_cast<u32>(static_cast<float>(value)));
  }
}

}  // namespace
}  // namespace tilepipe::testing
