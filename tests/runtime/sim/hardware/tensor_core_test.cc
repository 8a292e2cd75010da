// The tensor cores: their vector code against their definition, and which instructions exist.
#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include <tilepipe/runtime/sim/arithmetic/fragments.h>
#include <tilepipe/runtime/sim/arithmetic/tensor_core.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

// The exponents of the inputs and of C are drawn around these.
struct Style {
  const char* name = "";
  int a = 0;
  int b = 0;
  int c = 0;
  int spread = 2;
  int zero_percent = 0;
  int special_per_thousand = 0;
  bool all_ones = false;  // The largest significands, with one sign in each operand.
};

// The vector code takes inputs within 2^+-48 and C within 2^+-96, so several styles lie on those
// limits, and just beyond them.
constexpr Style kStyles[] = {
    {.name = "ordinary"},
    {.name = "wide", .spread = 24},
    {.name = "zeros", .zero_percent = 90},
    {.name = "specials", .zero_percent = 10, .special_per_thousand = 5},
    {.name = "carries", .spread = 0, .all_ones = true},
    {.name = "C far above", .c = 24},
    {.name = "C far below", .c = -24},
    {.name = "large", .a = 47, .b = 47, .c = 95, .spread = 1},
    {.name = "largest", .a = 48, .b = 48, .c = 96, .spread = 0, .all_ones = true},
    {.name = "too large", .a = 64, .b = 62, .c = 126},
    {.name = "large C", .a = 47, .b = 47, .c = 97, .spread = 1},
    {.name = "small", .a = -47, .b = -47, .c = -95, .spread = 1, .zero_percent = 30},
    {.name = "smallest", .a = -48, .b = -48, .c = -96, .spread = 0, .zero_percent = 70},
    {.name = "too small", .a = -52, .b = -52, .c = -104, .spread = 1, .zero_percent = 30},
    {.name = "small C", .a = -47, .b = -47, .c = -97, .spread = 1},
    {.name = "large by small", .a = 47, .b = -47, .spread = 1},
    {.name = "small products, large C", .a = -47, .b = -47, .c = 95, .spread = 1},
    {.name = "large products, small C", .a = 47, .b = 47, .c = -95, .spread = 1},
    {.name = "subnormal", .a = -127, .c = -127, .zero_percent = 30},
};

class Generator {
 public:
  Generator(const Style& style, u32 seed) : style_(style), random_(seed) {}

  int below(int limit) { return static_cast<int>(random_() % limit); }

  // Exponents that the type lacks become its subnormals, or its largest values.
  u32 value(DType type, int exponent, bool negative) {
    const auto noise = static_cast<u32>(random_());
    const FloatFormat format = format_of(type);
    if (format.exponent_bits == 0) return noise;  // An integer.
    const u64 ones = (u64{1} << format.mantissa_bits) - 1;
    exponent += below(2 * style_.spread + 1) - style_.spread;
    const u64 field = std::max(exponent - format.least_exponent() + 1, 0);
    u64 code = std::min(field << format.mantissa_bits | (style_.all_ones ? ones : noise & ones),
                        format.largest());
    if (below(100) < style_.zero_percent) code = 0;
    if (below(1000) < style_.special_per_thousand)
      code = below(2) == 0 ? format.nan() : std::min(format.largest() + 1, format.nan());
    if (style_.all_ones ? negative : below(2) == 0) code |= format.sign_mask();
    // The low bits of a tf32 word must not count.
    const int padding = detail::padding_bits(type);
    return static_cast<u32>(code << padding) | noise >> 16 >> (16 - padding);
  }

  std::vector<u8> operand(DType type, int elements, int exponent) {
    const bool negative = below(2) == 0;
    std::vector<u8> bytes(elements * size_of(type));
    for (size_t at = 0; at < bytes.size(); at += size_of(type)) {
      const u32 bits = value(type, exponent, negative);
      std::memcpy(&bytes[at], &bits, size_of(type));
    }
    return bytes;
  }

  sim::MmaMatrices matrices(isa::MmaOp op, int m) {
    op.negate_a = m == 64 && is_float(op.a) && below(2) == 0;
    op.negate_b = m == 64 && is_float(op.a) && below(2) == 0;
    op.saturate = !is_float(op.a) && below(2) == 0;
    sim::MmaMatrices in{op, m, m == 16 || below(4) != 0, {}, {}, {}};
    in.blackwell = op.kind != isa::MmaKind::kPlain;
    // The elements cannot leave their type's range, so the scales take them to the style's.
    for (int i = 0; i < m * op.scales(); ++i) in.a_scales.push_back(scale(op.scale, style_.a));
    for (int i = 0; i < op.n * op.scales(); ++i) in.b_scales.push_back(scale(op.scale, style_.b));
    in.a = operand(op.a, m * in.stored_k(), style_.a);
    in.b = operand(op.b, op.n * op.k, style_.b);
    for (int i = 0; op.sparse && i < m * in.stored_k(); ++i)
      in.b_index.push_back(static_cast<u8>(i % in.stored_k() * 2 + below(2)));
    return in;
  }

 private:
  u8 scale(DType type, int exponent) {
    if (below(1000) < 10 * style_.special_per_thousand) return ue8m0::kNan;
    if (type == DType::kUe4m3)
      return below(100) < style_.zero_percent ? 0 : static_cast<u8>(below(0x7f));
    return ue8m0::from_exponent(exponent - 10 + below(12)).bits;
  }

  Style style_;
  std::mt19937 random_;
};

void check_against_definition(const isa::MmaOp& op, int m, const Style& style, u32 seed) {
  Generator generator(style, seed);
  const sim::MmaMatrices in = generator.matrices(op, m);
  std::vector<u32> c(m * op.n);
  for (u32& bits : c) bits = generator.value(op.d, style.c, generator.below(2) == 0);
  std::vector<u32> expected(c.size());
  for (int i = 0; i < std::ssize(c); ++i)
    expected[i] = sim::multiply_element(in, i / op.n, i % op.n, in.accumulate ? c[i] : 0);
  sim::multiply(in, c);
  CHECK_MESSAGE(c == expected, name_of(op.a), " by ", name_of(op.b), " into ", name_of(op.d), ", m",
                m, "k", op.k, ", ", std::string(style.name), ", seed ", seed);
}

TEST_CASE("multiply gives the bits of multiply_element") {
  using enum DType;
  constexpr std::array<DType, 3> kTypes[] = {
      {kF32, kBf16, kBf16}, {kF32, kF16, kF16},   {kF32, kTf32, kTf32},
      {kF32, kE4m3, kE4m3}, {kF32, kE4m3, kE5m2}, {kF32, kE5m2, kE5m2},
      {kF16, kF16, kF16},   {kF16, kE5m2, kE4m3}, {kI32, kI8, kU8}};
  struct Shape {
    int m;
    int n;
    int row_bytes;
  };
  u32 seed = 0;
  for (const auto& [d, a, b] : kTypes) {
    for (const Shape shape : {Shape{64, 16, 32}, Shape{16, 8, 32}, Shape{16, 8, 16}}) {
      for (const bool sparse : {false, true}) {
        const int k = shape.row_bytes / size_of(a) * (sparse ? 2 : 1);
        const isa::MmaOp op{.d = d, .a = a, .b = b, .n = shape.n, .k = k, .sparse = sparse};
        for (const Style& style : kStyles) check_against_definition(op, shape.m, style, ++seed);
      }
    }
  }
}

TEST_CASE("multiply gives the bits of multiply_element with Blackwell's sums and scales") {
  using enum DType;
  u32 seed = 0;
  for (const isa::MmaKind kind : {isa::MmaKind::kF8f6f4, isa::MmaKind::kMxf8f6f4}) {
    for (const auto& [a, b] : {std::pair{kE4m3, kE4m3}, {kE5m2, kE3m2}, {kE4m3, kE2m1}}) {
      for (const Style& style : kStyles)
        check_against_definition({.a = a, .b = b, .k = 32, .kind = kind}, 16, style, ++seed);
    }
  }
  for (const DType scale : {kUe8m0, kUe4m3}) {
    const isa::MmaOp op{
        .a = kE2m1, .b = kE2m1, .n = 16, .k = 64, .kind = isa::MmaKind::kMxf4nvf4, .scale = scale};
    for (const Style& style : kStyles) check_against_definition(op, 64, style, ++seed);
  }
}

TEST_CASE("the simulator refuses the MMAs that ptxas refuses for sm_90a") {
  using enum DType;
  const auto exists = [](const isa::MmaOp& op, int m) {
    return !sim::why_no_instruction(op, m, true).has_value();
  };
  CHECK(exists({.a = kE4m3, .b = kE4m3, .k = 64, .sparse = true}, 16));
  CHECK_FALSE(exists({.a = kE4m3, .b = kE4m3, .k = 32, .sparse = true}, 16));
  CHECK_FALSE(exists({.d = kF16, .a = kE4m3, .b = kE4m3, .k = 64, .sparse = true}, 16));
  CHECK(exists({.d = kI32, .a = kI8, .b = kI8, .n = 24, .k = 32}, 64));
  CHECK_FALSE(exists({.d = kI32, .a = kI8, .b = kI8, .n = 40, .k = 32}, 64));
}

}  // namespace
}  // namespace tilepipe::testing
