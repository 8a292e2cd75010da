#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include <tilepipe/runtime/sim/ptx/types.h>

namespace tilepipe::sim::ptx {
namespace {

using enum Type::Kind;
using enum Type::Top;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

constexpr auto kTypes = std::to_array<Type>({
    {"pred", kPredicate, 1},
    {"b8", kBits, 8},
    {"b16", kBits, 16},
    {"b32", kBits, 32},
    {"b64", kBits, 64},
    {"b128", kBits, 64, 2},
    {"u8", kUnsigned, 8},
    {"u16", kUnsigned, 16},
    {"u32", kUnsigned, 32},
    {"u64", kUnsigned, 64},
    {"s8", kSigned, 8},
    {"s16", kSigned, 16},
    {"s32", kSigned, 32},
    {"s64", kSigned, 64},
    {"u16x2", kUnsigned, 16, 2},
    {"s16x2", kSigned, 16, 2},
    {"f64", kFloat, 64, 1, 11, 52},
    {"f32", kFloat, 32, 1, 8, 23},
    {"f32x2", kFloat, 32, 2, 8, 23},
    {"tf32", kFloat, 32, 1, 8, 10},
    {"f16", kFloat, 16, 1, 5, 10},
    {"f16x2", kFloat, 16, 2, 5, 10},
    {"bf16", kFloat, 16, 1, 8, 7},
    {"bf16x2", kFloat, 16, 2, 8, 7},
    {"e5m2", kFloat, 8, 1, 5, 2},
    {"e5m2x2", kFloat, 8, 2, 5, 2},
    {"e4m3", kFloat, 8, 1, 4, 3, kOneNan},
    {"e4m3x2", kFloat, 8, 2, 4, 3, kOneNan},
    {"ue4m3", kFloat, 8, 1, 4, 3, kOneNan},
    {"e3m2", kFloat, 8, 1, 3, 2, kNumbers},
    {"e3m2x2", kFloat, 8, 2, 3, 2, kNumbers},
    {"e2m3", kFloat, 8, 1, 2, 3, kNumbers},
    {"e2m3x2", kFloat, 8, 2, 2, 3, kNumbers},
    {"e2m1", kFloat, 4, 1, 2, 1, kNumbers},
    {"e2m1x2", kFloat, 4, 2, 2, 1, kNumbers},
    {"ue8m0", kFloat, 8, 1, 8, 0, kOneNan},
    {"ue8m0x2", kFloat, 8, 2, 8, 0, kOneNan},
});

u64 ones(int count) { return (u64{1} << count) - 1; }
int bias_of(const Type& type) { return static_cast<int>(ones(type.exponent_bits - 1)); }
double power_of_two(int exponent) {
  return bit_cast<double>(static_cast<u64>(exponent + 1023) << 52);
}

// `dropped` is the part of a unit that is cut off, as a fraction of 2^64.
bool rounds_away(Rounding rounding, bool negative, bool odd, u64 dropped) {
  constexpr u64 kHalf = u64{1} << 63;
  switch (rounding) {
    case Rounding::kNearestEven: return dropped > kHalf || (dropped == kHalf && odd);
    case Rounding::kNearestAway: return dropped >= kHalf;
    case Rounding::kDown: return negative && dropped != 0;
    case Rounding::kUp: return !negative && dropped != 0;
    default: return false;
  }
}

// A power of two with no sign, zero or infinity.
u64 narrow_to_scale(double value, Rounding rounding, bool finite) {
  constexpr int kNanCode = 255;
  if (std::isnan(value)) return kNanCode;
  int exponent = kNanCode;
  const double fraction = std::isinf(value) ? 1 : std::frexp(std::abs(value), &exponent);
  if (fraction == 0) return 0;
  const int code = exponent + 126 + (rounding == Rounding::kUp && fraction > 0.5 ? 1 : 0);
  return std::clamp(code, 0, finite ? kNanCode - 1 : kNanCode);
}

// `nearest` is a rounded result, and `error` has the sign of what that left out.
double to_odd(double nearest, double error) {
  if (!std::isfinite(nearest) || !(error < 0 || error > 0) || bit_cast<u64>(nearest) % 2 == 1)
    return nearest;
  return std::nextafter(nearest, std::copysign(kInfinity, error));
}

}  // namespace

const Type* find_type(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &Type::name);
  return found == kTypes.end() ? nullptr : found;
}

double widen(const Type& type, u64 bits) {
  if (type.bits == 64) return bit_cast<double>(bits);
  if (type.bits == 32) return bit_cast<float>(static_cast<u32>(bits));
  const int width = type.exponent_bits + type.mantissa_bits;
  const u64 code = bits & ones(width);
  const auto exponent = static_cast<int>(code >> type.mantissa_bits);
  const u64 mantissa = code & ones(type.mantissa_bits);
  if (type.top == kOneNan && code == ones(width)) return kNan;
  if (type.mantissa_bits == 0) return power_of_two(exponent - bias_of(type));
  const u64 significand = exponent == 0 ? mantissa : mantissa + (u64{1} << type.mantissa_bits);
  double size = static_cast<double>(significand) *
                power_of_two(std::max(exponent, 1) - bias_of(type) - type.mantissa_bits);
  if (type.top == kInfinityAndNan && static_cast<u64>(exponent) == ones(type.exponent_bits))
    size = mantissa == 0 ? kInfinity : kNan;
  return (bits >> width & 1) != 0 ? -size : size;
}

u64 narrow(const Type& type, double value, Rounding rounding, bool finite) {
  if (type.bits == 64) return bit_cast<u64>(value);
  if (type.mantissa_bits == 0) return narrow_to_scale(value, rounding, finite);
  const int width = type.exponent_bits + type.mantissa_bits;
  const int padding = type.bits == 32 ? 31 - width : 0;  // tf32 is the top of a word.
  if (std::isnan(value)) return ones(width) << padding;

  const bool negative = std::signbit(value);
  const u64 infinity = ones(type.exponent_bits) << type.mantissa_bits;
  const u64 largest = type.top == kInfinityAndNan ? infinity - 1
                      : type.top == kOneNan       ? ones(width) - 1
                                                  : ones(width);
  const u64 bits = bit_cast<u64>(std::abs(value));
  const auto stored_exponent = static_cast<int>(bits >> 52);
  const u64 significand = (bits & ones(52)) | (stored_exponent == 0 ? 0 : u64{1} << 52);
  // The exponent's field less 1, which the significand's leading bit adds again.
  const int field = stored_exponent - 1023 + bias_of(type) - 1;
  const int shift = std::min(52 - type.mantissa_bits - std::min(field, 0), 63);
  u64 code = (static_cast<u64>(std::max(field, 0)) << type.mantissa_bits) + (significand >> shift);
  code += rounds_away(rounding, negative, code % 2 == 1, significand << (64 - shift)) ? 1 : 0;
  if (code > largest) {
    const bool overflows = std::isinf(value) || rounds_away(rounding, negative, true, ~u64{0});
    code = overflows && !finite && type.top == kInfinityAndNan ? infinity : largest;
  }
  return (code | (negative ? u64{1} << width : 0)) << padding;
}

double flushed(const Type& type, double value) {
  return std::abs(value) < power_of_two(1 - bias_of(type)) ? std::copysign(0.0, value) : value;
}

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::kTowardZero: return std::trunc(value);
    case Rounding::kDown: return std::floor(value);
    case Rounding::kUp: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

double sum_to_odd(double a, double b, Rounding rounding) {
  // Terms that cancel give -0 when rounding down, and +0 otherwise.
  if (rounding == Rounding::kDown && a + b == 0) return -(-a - b);
  const double sum = a + b;
  const double from_b = sum - a;
  return to_odd(sum, (a - (sum - from_b)) + (b - from_b));
}

double quotient_to_odd(double a, double b) {
  const double quotient = a / b;
  return to_odd(quotient, std::fma(-quotient, b, a) * b);
}

double root_to_odd(double a) {
  const double root = std::sqrt(a);
  return to_odd(root, std::fma(-root, root, a));
}

double integer_to_odd(u64 magnitude) {
  const int excess = std::max(static_cast<int>(std::bit_width(magnitude)) - 53, 0);
  const u64 kept = magnitude >> excess | ((magnitude & ones(excess)) != 0 ? 1 : 0);
  return static_cast<double>(kept) * power_of_two(excess);
}

}  // namespace tilepipe::sim::ptx
