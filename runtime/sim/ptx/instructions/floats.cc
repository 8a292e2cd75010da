// Floating-point arithmetic and comparisons. An approximate instruction gives the correctly rounded
// value, since a card's bits are not documented.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <functional>

#include <tilepipe/runtime/sim/ptx/instructions/comparisons.h>

namespace tilepipe::sim::ptx {
namespace {

// An instruction's type, and how it reads its operands and rounds its result.
struct Format {
  explicit Format(Decoder& in)
      : rounding(static_cast<Rounding>(std::max(in.take_one_of({"rn", "rz", "rm", "rp"}), 0))),
        flushes(in.take("ftz")),
        saturates(in.take("sat")),
        relu(in.take("relu")),
        type(&in.take_type()) {
    if (type->bits < 16 || !type->is_float()) throw Unmodelled();
  }

  bool is_f64() const { return type->bits == 64; }
  bool is_directed_f64() const { return is_f64() && rounding != Rounding::kNearestEven; }
  // The host's own arithmetic then gives the same bits, and much sooner.
  bool is_plain_f32() const {
    return type->name == "f32" && rounding == Rounding::kNearestEven && !flushes && !saturates;
  }
  double read(u64 word, int index) const {
    const double value = widen(*type, type->part(word, index));
    return flushes ? flushed(*type, value) : value;
  }
  u64 write(double value) const {
    if (saturates) value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value <= 0) value = 0;
    const u64 bits = narrow(*type, value, rounding);
    return flushes ? narrow(*type, flushed(*type, widen(*type, bits))) : bits;
  }
  // `function` on each value of packed operands.
  template <class F, class... Words> u64 apply(const F& function, Words... words) const {
    u64 result = 0;
    for (int i = 0; i < type->count; ++i)
      result |= write(function(read(words, i)...)) << i * type->bits;
    return result;
  }

  Rounding rounding;
  bool flushes;
  bool saturates;
  bool relu;
  const Type* type;
};

// Every f32 operation gives this one NaN.
u32 canonical(float value) { return std::isnan(value) ? 0x7fff'ffff : bit_cast<u32>(value); }

// No wider type could leave the rounding of an f64 for later, so the host's own mode does it. The
// volatile values keep the arithmetic between the two changes of mode.
void directed(Decoder& in, Rounding rounding, size_t operands,
              double (*function)(double, double, double)) {
  constexpr std::array kModes{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  const Slot d = in.write();
  std::array sources{kTrue, kTrue, kTrue};
  for (size_t i = 0; i < operands; ++i) sources.at(i) = in.read();
  in.execute([=, mode = kModes.at(static_cast<size_t>(rounding))](Context& thread) {
    const volatile auto a = thread.get<double>(sources[0]);
    const volatile auto b = thread.get<double>(sources[1]);
    const volatile auto c = thread.get<double>(sources[2]);
    std::fesetround(mode);
    const volatile double result = function(a, b, c);
    std::fesetround(FE_TONEAREST);
    thread.set<double>(d, result);
  });
}

// The type of the first operands of an f32 instruction, if they are f16 or bf16.
const Type* take_narrow_source(Decoder& in, const Format& format) {
  if (format.type->name != "f32" || in.last_type() == nullptr) return nullptr;
  const Type& source = in.take_type();
  if (source.bits != 16 || source.count != 1) throw Unmodelled();
  return &source;
}

template <class F> void unary(Decoder& in, const Format& format, F function) {
  in.compute([=](u64 a) { return format.apply(function, a); });
}

// `Op` is the host's operation, and `to_odd` the one that leaves the rounding to `Format`.
template <class Op, class F> void binary(Decoder& in, const Format& format, F to_odd) {
  if (format.is_directed_f64())
    return directed(in, format.rounding, 2, [](double a, double b, double) { return Op()(a, b); });
  if (format.is_f64()) return in.compute([](double a, double b) { return Op()(a, b); });
  if (format.is_plain_f32())
    return in.compute([](float a, float b) { return canonical(Op()(a, b)); });
  in.compute([=](u64 a, u64 b) { return format.apply(to_odd, a, b); });
}

template <class Op> void decode_float_sum(Decoder& in) {
  const Format format(in);
  const auto sum = [rounding = format.rounding](double a, double b) {
    return sum_to_odd(a, std::is_same_v<Op, std::minus<>> ? -b : b, rounding);
  };
  const Type* const source = take_narrow_source(in, format);
  if (source == nullptr) return binary<Op>(in, format, sum);
  in.compute([=](u64 a, float b) { return format.write(sum(widen(*source, a), b)); });
}

// A product of two f32 is exact in a double.
void decode_float_mul(Decoder& in) { binary<std::multiplies<>>(in, Format(in), std::multiplies()); }

void decode_div(Decoder& in) {
  in.take_one_of({"approx", "full"});
  binary<std::divides<>>(in, Format(in), quotient_to_odd);
}

void decode_fma(Decoder& in) {
  const Format format(in);
  if (const Type* const source = take_narrow_source(in, format)) {
    return in.compute([=](u64 a, u64 b, float c) {
      return format.write(sum_to_odd(widen(*source, a) * widen(*source, b), c, format.rounding));
    });
  }
  if (format.is_directed_f64()) {
    return directed(in, format.rounding, 3,
                    [](double a, double b, double c) { return std::fma(a, b, c); });
  }
  if (format.is_f64())
    return in.compute([](double a, double b, double c) { return std::fma(a, b, c); });
  if (format.is_plain_f32())
    return in.compute([](float a, float b, float c) { return canonical(std::fma(a, b, c)); });
  in.compute([format](u64 a, u64 b, u64 c) {
    return format.apply(
        [&](double x, double y, double z) { return sum_to_odd(x * y, z, format.rounding); }, a, b,
        c);
  });
}

void decode_rcp(Decoder& in) {
  in.take("approx");
  const Format format(in);
  if (format.is_directed_f64())
    return directed(in, format.rounding, 1, [](double a, double, double) { return 1 / a; });
  unary(in, format,
        [f64 = format.is_f64()](double a) { return f64 ? 1 / a : quotient_to_odd(1, a); });
}

void decode_sqrt(Decoder& in) {
  in.take("approx");
  const Format format(in);
  if (format.is_directed_f64())
    return directed(in, format.rounding, 1, [](double a, double, double) { return std::sqrt(a); });
  unary(in, format,
        [f64 = format.is_f64()](double a) { return f64 ? std::sqrt(a) : root_to_odd(a); });
}

void approximate(Decoder& in, double (*function)(double)) {
  in.require("approx");
  unary(in, Format(in), function);
}

template <class Before> void decode_float_extreme(Decoder& in) {
  const bool nan_wins = in.take("NaN");
  const bool of_sizes = in.take("abs");
  const Format format(in);
  const auto extreme = [=](double a, double b) {
    if (of_sizes) a = std::abs(a), b = std::abs(b);
    if (std::isunordered(a, b)) return nan_wins ? a + b : std::isnan(a) ? b : a;
    if (a == b) return Before()(std::copysign(1.0, a), std::copysign(1.0, b)) ? a : b;
    return Before()(a, b) ? a : b;
  };
  if (in.take("xorsign")) {
    const auto with_sign = [extreme](double a, double b) {
      return std::copysign(extreme(a, b), std::signbit(a) != std::signbit(b) ? -1.0 : 1.0);
    };
    return in.compute([=](u64 a, u64 b) { return format.apply(with_sign, a, b); });
  }
  if (in.statement().operands.size() == 4) {
    return in.compute(
        [=](u64 a, u64 b, u64 c) { return format.apply(extreme, format.apply(extreme, a, b), c); });
  }
  if (format.is_plain_f32())
    return in.compute(
        [=](float a, float b) { return canonical(static_cast<float>(extreme(a, b))); });
  in.compute([=](u64 a, u64 b) { return format.apply(extreme, a, b); });
}

void decode_abs(Decoder& in) {
  const Format format(in);
  if (format.is_plain_f32()) return in.compute([](float a) { return canonical(std::abs(a)); });
  unary(in, format, [](double a) { return std::abs(a); });
}

void decode_copysign(Decoder& in) {
  const u64 sign = u64{1} << (in.take_type().bits - 1);
  in.compute([sign](u64 a, u64 b) { return (a & sign) | (b & (sign - 1)); });
}

void decode_testp(Decoder& in) {
  // Each has a bit for each class: normal or zero, subnormal, infinite, and NaN.
  constexpr std::array kClasses{3, 4, 7, 8, 1, 2};
  const int classes = kClasses[in.require_one_of(
      {"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  in.compute([classes, type = in.take_type()](u64 word) {
    const double a = widen(type, word);
    return (classes & (std::isnan(a) ? 8 : std::isinf(a) ? 4 : flushed(type, a) != a ? 2 : 1)) != 0;
  });
}

// Whether the relation holds of value `index` of two registers.
auto take_float_relation(Decoder& in, const Format& format) {
  // Each name's index, plus 1, has a bit for each outcome: less, equal, greater and unordered.
  const int outcomes = 1 + in.require_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan",
                                              "ltu", "equ", "leu", "gtu", "neu", "geu"});
  return [=](u64 x, u64 y, int index) {
    const double a = format.read(x, index);
    const double b = format.read(y, index);
    return (outcomes & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0;
  };
}

void decode_float_setp(Decoder& in) {
  const Format format(in);
  const auto holds = take_float_relation(in, format);
  if (format.type->count == 1)
    return set_predicates<u64>(in, [holds](u64 a, u64 b) { return holds(a, b, 0); });
  Combination combined(in);
  const std::pair<Slot, Slot> results = in.write_pair();
  const Slot a = in.read();
  const Slot b = in.read();
  combined.read(in);
  in.execute([=](Context& thread) {
    const auto of = [&](int index) {
      return combined(thread, holds(thread.get<u64>(a), thread.get<u64>(b), index));
    };
    const bool high = of(1);
    thread.set(results.first, of(0));
    thread.set(results.second, high);
  });
}

void decode_float_set(Decoder& in) {
  const Type& result = in.take_type();
  const Format format(in);
  set_values(in, result, format.type->count, take_float_relation(in, format));
}

constexpr auto kFloatInstructions = std::to_array<Mnemonic>({
    {"add", decode_float_sum<std::plus<>>},
    {"sub", decode_float_sum<std::minus<>>},
    {"mul", decode_float_mul},
    {"div", decode_div},
    {"fma", decode_fma},
    {"mad", decode_fma},
    {"rcp", decode_rcp},
    {"sqrt", decode_sqrt},
    {"rsqrt", [](Decoder& in) { approximate(in, [](double a) { return 1 / std::sqrt(a); }); }},
    {"ex2", [](Decoder& in) { approximate(in, [](double a) { return std::exp2(a); }); }},
    {"lg2", [](Decoder& in) { approximate(in, [](double a) { return std::log2(a); }); }},
    {"sin", [](Decoder& in) { approximate(in, [](double a) { return std::sin(a); }); }},
    {"cos", [](Decoder& in) { approximate(in, [](double a) { return std::cos(a); }); }},
    {"tanh", [](Decoder& in) { approximate(in, [](double a) { return std::tanh(a); }); }},
    {"min", decode_float_extreme<std::less<>>},
    {"max", decode_float_extreme<std::greater<>>},
    {"abs", decode_abs},
    {"neg", [](Decoder& in) { unary(in, Format(in), std::negate()); }},
    {"copysign", decode_copysign},
    {"testp", decode_testp},
    {"set", decode_float_set},
    {"setp", decode_float_setp},
});

}  // namespace

std::span<const Mnemonic> float_instructions() { return kFloatInstructions; }

}  // namespace tilepipe::sim::ptx
