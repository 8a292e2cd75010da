// The types of PTX, and the values of its floats.
//
// Nothing here uses layout/float_format.h or runtime/isa. A `ptx:` and a `sim:` device then round
// by separate code, and their agreement is evidence.
#pragma once

#include <string_view>

#include <tilepipe/layout/base.h>

namespace tilepipe::sim::ptx {

struct Type {
  enum class Kind : u8 { kPredicate, kBits, kUnsigned, kSigned, kFloat };
  // What the largest exponent of a float is for.
  enum class Top : u8 { kInfinityAndNan, kOneNan, kNumbers };

  std::string_view name;
  Kind kind = Kind::kBits;
  int bits = 0;   // Of one value.
  int count = 1;  // Of values in a register.
  int exponent_bits = 0;
  int mantissa_bits = 0;
  Top top = Top::kInfinityAndNan;

  bool is_float() const { return kind == Kind::kFloat; }
  bool is_signed() const { return kind == Kind::kSigned; }
  u32 bytes() const { return static_cast<u32>(bits * count + 7) / 8; }
  // Value `index` of a register.
  u64 part(u64 word, int index) const { return word >> index * bits & ~u64{0} >> (64 - bits); }
  // An integer, extended to 64 bits.
  u64 extended(u64 word) const {
    const int unused = 64 - bits;
    return is_signed() ? static_cast<u64>(static_cast<i64>(word << unused) >> unused)
                       : word << unused >> unused;
  }
};

// Null for a name that is no type.
const Type* find_type(std::string_view name);

enum class Rounding : u8 { kNearestEven, kTowardZero, kDown, kUp, kNearestAway };

// Exact.
double widen(const Type& type, u64 bits);
// `finite` gives the largest number in place of infinity. A NaN gives the canonical one.
u64 narrow(const Type& type, double value, Rounding rounding = Rounding::kNearestEven,
           bool finite = false);
// Zero, with the value's sign, if the type holds it only as a subnormal.
double flushed(const Type& type, double value);
double round_to_integer(double value, Rounding rounding);

// These round to odd: an inexact result has its last bit set. `narrow` then rounds it to f32 or
// less as it would the exact result. The operands are values of such a type.
double sum_to_odd(double a, double b, Rounding rounding);
double quotient_to_odd(double a, double b);
double root_to_odd(double a);
double integer_to_odd(u64 magnitude);

}  // namespace tilepipe::sim::ptx
