// `multiply` in vector instructions, for sums into f32 of values well inside its range.
//
// There the fused sum needs no integer decoding. A product of two inputs is exact in f32; so is the
// product of their powers of two, whose maximum is the alignment; and cutting a term toward zero is
// a conversion to an integer.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include <tilepipe/runtime/sim/arithmetic/tensor_core.h>

namespace tilepipe::sim {
namespace {

constexpr size_t kLanes = 8;
constexpr size_t kMaxDepth = 64;
// With inputs inside 2^+-48 and C inside 2^+-96, no step below overflows or loses a bit.
constexpr int kInputExponentLimit = 48;
constexpr float kLeastUnit = 0x1p-96F;
constexpr float kLargestUnit = 0x1p96F;
constexpr u32 kExponentField = 0x7f800000;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = i32 __attribute__((vector_size(4 * kLanes)));
using Words = u32 __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(8 * kLanes)));
using Longs = u64 __attribute__((vector_size(8 * kLanes)));

struct Input {
  float value = 0;
  float unit = 0;  // 2^exponent; 0 for a zero, and below 0 for a value that needs the slow way.
};

Input decode_input(DType type, u32 bits) {
  const FloatParts parts = detail::decode(type, bits);
  if (parts.is_zero()) return {};
  if (parts.kind != FloatParts::Kind::kFinite || std::abs(parts.exponent) > kInputExponentLimit)
    return {0, -1};
  const auto unit = bit_cast<float>(static_cast<u32>(parts.exponent + 127) << 23);
  const float value =
      static_cast<float>(parts.significand) / static_cast<float>(1 << parts.point) * unit;
  return {parts.negative ? -value : value, unit};
}

template <DType Type> const Input* table_of() {
  static const std::vector<Input> kTable = [] {
    std::vector<Input> table(size_t{1} << (8 * size_of(Type)));
    for (u32 bits = 0; bits < table.size(); ++bits) table[bits] = decode_input(Type, bits);
    return table;
  }();
  return kTable.data();
}

class InputDecoder {
 public:
  explicit InputDecoder(DType type) : type_(type) {
    if (type == DType::kF16) table_ = table_of<DType::kF16>();
    if (type == DType::kBf16) table_ = table_of<DType::kBf16>();
    if (type == DType::kE4m3) table_ = table_of<DType::kE4m3>();
    if (type == DType::kE5m2) table_ = table_of<DType::kE5m2>();
    if (type == DType::kE2m1) table_ = table_of<DType::kE2m1>();
  }
  Input operator()(u32 bits) const {
    return table_ != nullptr ? table_[bits] : decode_input(type_, bits);
  }

 private:
  DType type_;
  const Input* table_ = nullptr;
};

// With a ue8m0 block scale folded in.
Input scaled(Input input, const FloatParts& scale) {
  if (scale.is_nan()) return {0, -1};
  if (scale.exponent == 0 || input.unit <= 0) return input;
  const int exponent = static_cast<int>(bit_cast<u32>(input.unit) >> 23) - 127 + scale.exponent;
  if (std::abs(exponent) > kInputExponentLimit) return {0, -1};
  const auto factor = bit_cast<float>(static_cast<u32>(scale.exponent + 127) << 23);
  return {input.value * factor, input.unit * factor};
}

// Eight columns of B.
struct alignas(sizeof(Floats)) Panel {
  std::array<Floats, kMaxDepth> values;
  std::array<Floats, kMaxDepth> units;
  bool slow;
};

struct Row {
  std::array<Input, kMaxDepth / 2> inputs;
  std::array<u8, kMaxDepth / 2> partners;
  bool slow;
};

// Too large for a fiber's stack. No fiber yields while it uses them.
struct Decoded {
  std::array<Row, 128> rows;
  Panel panel;
};

Decoded& decoded() {
  thread_local const auto kOfThread = std::make_unique<Decoded>();
  return *kOfThread;
}

void decode_panel(const MmaMatrices& in, int first_col, Panel& panel) {
  const InputDecoder decoder(in.op.b);
  panel.slow = false;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    const int col = first_col + static_cast<int>(lane);
    const FloatParts scale = in.b_scale(col, 0);
    for (size_t k = 0; k < static_cast<size_t>(in.op.k); ++k) {
      const Input input = scaled(decoder(in.b_bits(col, static_cast<int>(k))), scale);
      panel.values[k][lane] = input.value;
      panel.units[k][lane] = input.unit;
      panel.slow |= input.unit < 0;
    }
  }
}

void decode_row(const MmaMatrices& in, int index, Row& row) {
  const InputDecoder decoder(in.op.a);
  const auto depth = static_cast<size_t>(in.stored_k());
  const FloatParts scale = in.a_scale(index, 0);
  row.slow = false;
  for (size_t k = 0; k < depth; ++k) {
    Input input = scaled(decoder(in.a_bits(index, static_cast<int>(k))), scale);
    if (in.op.negate_a != in.op.negate_b) input.value = -input.value;
    row.inputs[k] = input;
    row.partners[k] =
        in.op.sparse ? in.b_index[static_cast<size_t>(index) * depth + k] : static_cast<u8>(k);
    row.slow |= input.unit < 0;
  }
}

// Eight results. False, with `d` untouched, where C is out of range.
template <size_t Depth, bool Sparse, int FractionBits = 25>
[[gnu::always_inline]] inline bool sum_lanes(const Row& row, const Panel& panel, u32* d) {
  constexpr int kDroppedOfDouble = 52 - std::min(FractionBits, 23);
  Words c;
  std::memcpy(&c, d, sizeof c);
  const auto c_unit = reinterpret_cast<Floats>(c & kExponentField);
  const Ints out_of_range = (c_unit > kLargestUnit) | ((c_unit < kLeastUnit) & (c << 1 != 0));
  std::array<u64, kLanes / 2> flags{};
  std::memcpy(flags.data(), &out_of_range, sizeof out_of_range);
  if ((flags[0] | flags[1] | flags[2] | flags[3]) != 0) return false;

  // Positive floats order as their bits do, and an integer maximum has the shorter latency.
  auto largest = reinterpret_cast<Ints>(c_unit < kLeastUnit ? Floats{} + kLeastUnit : c_unit);
#pragma GCC unroll 32
  for (size_t k = 0; k < Depth; ++k) {
    const auto unit =
        reinterpret_cast<Ints>(row.inputs[k].unit * panel.units[Sparse ? row.partners[k] : k]);
    largest = unit > largest ? unit : largest;
  }
  const auto scale =
      reinterpret_cast<Floats>(((254U + FractionBits) << 23) - reinterpret_cast<Words>(largest));
  std::array<Ints, 2> sums{};  // Sixteen terms below 2^27 fit one; C might not.
#pragma GCC unroll 32
  for (size_t k = 0; k < Depth; ++k) {
    sums[FractionBits == 25 ? k / 16 : 0] += __builtin_convertvector(
        row.inputs[k].value * panel.values[Sparse ? row.partners[k] : k] * scale, Ints);
  }
  Doubles exact = __builtin_convertvector(sums[0], Doubles) +
                  __builtin_convertvector(
                      __builtin_convertvector(reinterpret_cast<Floats>(c) * scale, Ints), Doubles);
  if constexpr (FractionBits == 25 && Depth > 16)
    exact += __builtin_convertvector(sums[1], Doubles);
  const auto cut =
      reinterpret_cast<Doubles>(reinterpret_cast<Longs>(exact) & (~u64{0} << kDroppedOfDouble));
  const Floats result = __builtin_convertvector(cut, Floats) *
                        reinterpret_cast<Floats>(largest - (FractionBits << 23));
  std::memcpy(d, &result, sizeof result);
  return true;
}

void sum_lanes_slowly(const MmaMatrices& in, int row, int first_col, u32* d) {
  for (int lane = 0; lane < static_cast<int>(kLanes); ++lane) {
    d[lane] = multiply_element(in, row, first_col + lane, d[lane]);
  }
}

template <size_t Depth, bool Sparse, int FractionBits = 25>
[[gnu::always_inline]] inline void sum_all(const MmaMatrices& in, u32* d) {
  auto& [rows, panel] = decoded();
  for (int row = 0; row < in.m; ++row) decode_row(in, row, rows[static_cast<size_t>(row)]);
  for (int col = 0; col < in.op.n; col += kLanes) {
    decode_panel(in, col, panel);
    for (int row = 0; row < in.m; ++row) {
      const Row& inputs = rows[static_cast<size_t>(row)];
      u32* out = d + static_cast<ptrdiff_t>(row) * in.op.n + col;
      if (inputs.slow || panel.slow ||
          !sum_lanes<Depth, Sparse, FractionBits>(inputs, panel, out)) {
        sum_lanes_slowly(in, row, col, out);
      }
    }
  }
}

[[gnu::always_inline]] inline void sum_any(const MmaMatrices& in, u32* d) {
  switch (in.stored_k()) {
    case 8: return in.op.sparse ? sum_all<8, true>(in, d) : sum_all<8, false>(in, d);
    case 16: return in.op.sparse ? sum_all<16, true>(in, d) : sum_all<16, false>(in, d);
    default:
      if (in.blackwell) return in.op.sparse ? sum_all<32, true>(in, d) : sum_all<32, false>(in, d);
      return in.op.sparse ? sum_all<32, true, 13>(in, d) : sum_all<32, false, 13>(in, d);
  }
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void sum_with_avx2(const MmaMatrices& in, u32* d) { sum_any(in, d); }
#endif

void sum_with_vectors(const MmaMatrices& in, u32* d) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") != 0) return sum_with_avx2(in, d);
#endif
  sum_any(in, d);
}

// A row of packed fp4, with the value and the power of two of each run's scale.
struct Fp4Row {
  static constexpr size_t kRuns = kMaxDepth / kFp4Run;

  std::array<short, kMaxDepth> halves{};
  std::array<double, kRuns> scales{};
  std::array<double, kRuns> units{};

  Fp4Row(const MmaMatrices& in, int row, bool of_a) {
    const u8* codes = &(of_a ? in.a : in.b)[static_cast<size_t>(row) * kMaxDepth];
    for (size_t k = 0; k < kMaxDepth; ++k) halves[k] = kFp4Halves[codes[k]];
    const double half = (of_a ? in.op.negate_a : in.op.negate_b) ? -0.5 : 0.5;
    for (size_t run = 0; run < kRuns; ++run) {
      const int k = static_cast<int>(run) * kFp4Run;
      const FloatParts scale = of_a ? in.a_scale(row, k) : in.b_scale(row, k);
      units[run] = scale.is_zero() ? 0 : std::ldexp(1.0, scale.exponent);
      scales[run] = scale.is_nan() ? NAN
                                   : half * std::ldexp(static_cast<double>(scale.significand),
                                                       scale.exponent - scale.point);
    }
  }
};

// Every step is exact in a double. False, with `d` untouched, for a special or a tiny value.
bool sum_fp4(const Fp4Row& a, const Fp4Row& b, u32& d) {
  const double c = bit_cast<float>(d);
  double largest = c == 0 ? 0x1p-133 : std::max(bit_cast<float>(d & kExponentField), 0x1p-126F);
  double any = c;
  std::array<double, Fp4Row::kRuns> terms{};
  for (size_t run = 0; run < terms.size(); ++run) {
    int quarters = 0;
    for (size_t k = run * kFp4Run; k < (run + 1) * kFp4Run; ++k)
      quarters += a.halves[k] * b.halves[k];
    terms[run] = quarters * a.scales[run] * b.scales[run];
    any += terms[run];
    largest = std::max(largest, a.units[run] * b.units[run]);
  }
  if (!std::isfinite(any)) return false;
  const double scale = 0x1p35 / largest;
  auto total = static_cast<i64>(c * scale);
  for (const double term : terms) total += static_cast<i64>(term * scale);
  const double sum = static_cast<double>(total) * largest * 0x1p-35;
  if (total != 0 && (std::abs(sum) < 0x1p-126 || std::abs(sum) >= 0x1p128)) return false;
  d = bit_cast<u32>(static_cast<float>(bit_cast<double>(bit_cast<u64>(sum) >> 29 << 29)));
  return true;
}

void sum_all_fp4(const MmaMatrices& in, u32* d) {
  std::vector<Fp4Row> cols;
  cols.reserve(static_cast<size_t>(in.op.n));
  for (int col = 0; col < in.op.n; ++col) cols.emplace_back(in, col, false);
  for (int row = 0; row < in.m; ++row) {
    const Fp4Row a(in, row, true);
    for (int col = 0; col < in.op.n; ++col, ++d) {
      if (!sum_fp4(a, cols[static_cast<size_t>(col)], *d)) *d = multiply_element(in, row, col, *d);
    }
  }
}

}  // namespace

void multiply(const MmaMatrices& in, std::span<u32> d) {
  if (!in.accumulate) std::ranges::fill(d, 0);
  if (in.op.elements_per_byte() == 2) return sum_all_fp4(in, d.data());
  const bool widened_fp8 = in.m == 16 && size_of(in.op.a) == 1 && !in.blackwell;
  if (in.op.d == DType::kF32 && !widened_fp8 && in.stored_k() >= 8)
    return sum_with_vectors(in, d.data());
  for (int row = 0; row < in.m; ++row) {
    for (int col = 0; col < in.op.n; col += kLanes) {
      sum_lanes_slowly(in, row, col, &d[row * in.op.n + col]);
    }
  }
}

}  // namespace tilepipe::sim
