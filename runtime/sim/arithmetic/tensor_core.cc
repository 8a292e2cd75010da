#include <algorithm>
#include <cstdlib>
#include <limits>

#include <absl/container/inlined_vector.h>

#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/sim/arithmetic/tensor_core.h>

namespace tilepipe::sim {
namespace {

using detail::decode;
using detail::encode;

FloatParts product(FloatParts a, FloatParts b) {
  FloatParts result{.negative = a.negative != b.negative,
                    .exponent = a.exponent + b.exponent,
                    .point = a.point + b.point,
                    .significand = a.significand * b.significand};
  if (a.is_infinite() || b.is_infinite()) {
    result.kind = a.is_zero() || b.is_zero() ? FloatParts::Kind::kNan : FloatParts::Kind::kInfinite;
  }
  if (a.is_nan() || b.is_nan()) result.kind = FloatParts::Kind::kNan;
  return result;
}

class FusedSum {
 public:
  FusedSum(DType result, int fraction_bits) : result_(result), fraction_bits_(fraction_bits) {}

  void add(FloatParts term) {
    if (term.is_nan() || term.is_infinite()) {
      // A NaN counts as infinities of both signs.
      plus_infinity_ |= term.is_nan() || !term.negative;
      minus_infinity_ |= term.is_nan() || term.negative;
    } else if (!term.is_zero()) {
      terms_.push_back(term);
    }
  }

  // A term of zero that takes part in the alignment all the same.
  void align_to(int exponent) { least_exponent_ = std::max(least_exponent_, exponent); }

  u32 finish() const {
    const FloatFormat format = format_of(result_);
    if (plus_infinity_ && minus_infinity_) return static_cast<u32>(format.nan());
    if (plus_infinity_ || minus_infinity_) return with_sign(format.infinity(), minus_infinity_);

    const bool half = result_ == DType::kF16;
    int exponent = least_exponent_;
    for (const FloatParts& term : terms_) exponent = std::max(exponent, term.exponent);
    i64 total = 0;
    for (const FloatParts& term : terms_) {
      const int shift = std::min(exponent - term.exponent + term.point, 63);
      const auto aligned = static_cast<i64>(term.significand << fraction_bits_ >> shift);
      total += term.negative ? -aligned : aligned;
    }
    u64 magnitude = format.round({.exponent = exponent,
                                  .point = fraction_bits_,
                                  .significand = static_cast<u64>(std::abs(total))},
                                 half ? Rounding::kNearestEven : Rounding::kTowardZero);
    if (!half && fraction_bits_ < format.mantissa_bits) {
      const int dropped = format.mantissa_bits - fraction_bits_;
      magnitude = magnitude >> dropped << dropped;
    }
    return with_sign(std::min(magnitude, format.infinity()), total < 0 && magnitude != 0);
  }

 private:
  u32 with_sign(u64 magnitude, bool negative) const {
    return static_cast<u32>(magnitude | (negative ? format_of(result_).sign_mask() : 0));
  }

  DType result_;
  int fraction_bits_;
  int least_exponent_ = result_ == DType::kF16 ? -21 : -133;  // The card never aligns below these.
  bool plus_infinity_ = false;
  bool minus_infinity_ = false;
  absl::InlinedVector<FloatParts, 33> terms_;
};

u32 b_partner(const MmaMatrices& in, int row, int col, int index) {
  return in.b_bits(col, in.op.sparse ? in.b_index[row * in.stored_k() + index] : index);
}

u32 integer_element(const MmaMatrices& in, int row, int col, u32 c) {
  const auto value = [](DType type, u32 bits) {
    return type == DType::kI8 ? i64{static_cast<i8>(bits)} : i64{bits};
  };
  i64 total = static_cast<i32>(c);
  for (int i = 0; i < in.stored_k(); ++i) {
    total += value(in.op.a, in.a_bits(row, i)) * value(in.op.b, b_partner(in, row, col, i));
  }
  using Limits = std::numeric_limits<i32>;
  return static_cast<u32>(in.op.saturate ? std::clamp<i64>(total, Limits::min(), Limits::max())
                                         : total);
}

// Hopper has no fp8 mma.sync. It widens to f16, sums the first and the second pair of every four
// elements in two chained instructions, and adds C with an ordinary addition.
u32 widened_fp8_element(const MmaMatrices& in, int row, int col, u32 c) {
  const DType d = in.op.d;
  const auto widen = [](DType type, u32 bits) {
    return decode(DType::kF16, encode(DType::kF16, decode(type, bits)));
  };
  u32 partial = 0;
  for (int pair = 0; pair < 2; ++pair) {
    FusedSum sum(d, 25);
    sum.add(decode(d, partial));
    for (int i = 0; i < in.stored_k(); ++i) {
      if (i / 2 % 2 != pair) continue;
      sum.add(
          product(widen(in.op.a, in.a_bits(row, i)), widen(in.op.b, b_partner(in, row, col, i))));
    }
    partial = sum.finish();
  }
  if (d == DType::kF32)
    return bit_cast<u32>(isa::add_rn(bit_cast<float>(partial), bit_cast<float>(c)));
  // A double holds the sum of two f16 exactly.
  const auto wide = [](u32 bits) { return double{f16{static_cast<u16>(bits)}.to_float()}; };
  return f16::from(wide(partial) + wide(c)).bits;
}

u32 packed_fp4_element(const MmaMatrices& in, int row, int col, u32 c) {
  const u8* a = &in.a[static_cast<size_t>(row) * static_cast<size_t>(in.op.k)];
  const u8* b = &in.b[static_cast<size_t>(col) * static_cast<size_t>(in.op.k)];
  FusedSum sum(DType::kF32, 35);
  sum.add(decode(DType::kF32, c));
  for (int first = 0; first < in.op.k; first += kFp4Run) {
    int quarters = 0;
    for (int k = first; k < first + kFp4Run; ++k) quarters += kFp4Halves[a[k]] * kFp4Halves[b[k]];
    const FloatParts scale = product(in.a_scale(row, first), in.b_scale(col, first));
    if (!scale.is_zero()) sum.align_to(scale.exponent);
    sum.add(product(scale, {.negative = (quarters < 0) != (in.op.negate_a != in.op.negate_b),
                            .point = 2,
                            .significand = static_cast<u64>(std::abs(quarters))}));
  }
  return sum.finish();
}

}  // namespace

FloatParts MmaMatrices::scale(const std::vector<u8>& scales, int row, int k) const {
  if (!op.block_scaled()) return {.significand = 1};
  const bool e4m3 = op.scale == DType::kUe4m3;
  const u8 bits = scales[row * op.scales() + k * op.scales() / op.k];
  if (e4m3) return decode(DType::kE4m3, bits & 0x7f);
  if (bits == ue8m0::kNan) return {.kind = FloatParts::Kind::kNan};
  return {.exponent = bits - 127, .significand = 1};
}

u32 multiply_element(const MmaMatrices& in, int row, int col, u32 c) {
  const isa::MmaOp& op = in.op;
  if (!is_float(op.d)) return integer_element(in, row, col, c);
  if (op.elements_per_byte() == 2) return packed_fp4_element(in, row, col, c);
  const bool fp8 = size_of(op.a) == 1 && !in.blackwell;
  if (fp8 && in.m == 16) return widened_fp8_element(in, row, col, c);
  FusedSum sum(op.d, fp8 ? 13 : 25);
  sum.add(decode(op.d, c));
  const FloatParts scale = product(in.a_scale(row, 0), in.b_scale(col, 0));
  for (int i = 0; i < in.stored_k(); ++i) {
    FloatParts term =
        product(decode(op.a, in.a_bits(row, i)), decode(op.b, b_partner(in, row, col, i)));
    term.negative ^= op.negate_a != op.negate_b;
    sum.add(product(term, scale));
  }
  return sum.finish();
}

}  // namespace tilepipe::sim
