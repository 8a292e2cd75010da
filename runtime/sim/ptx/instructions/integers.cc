// Integer arithmetic, logic, and comparisons of integers.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <limits>

#include <tilepipe/runtime/sim/ptx/instructions/comparisons.h>

namespace tilepipe::sim::ptx {
namespace {

__extension__ using u128 = unsigned __int128;

template <class T> constexpr u32 kBits = 8 * sizeof(T);

// Calls `visit` with a value of the C++ type that stands for the instruction's.
template <class Visit> void with_integer(Decoder& in, Visit visit) {
  const Type& type = in.take_type();
  if (type.is_float() || type.count != 1) throw Unmodelled();
  switch (type.bits) {
    case 16: return type.is_signed() ? visit(std::int16_t{}) : visit(u16{});
    case 32: return type.is_signed() ? visit(i32{}) : visit(u32{});
    case 64: return type.is_signed() ? visit(i64{}) : visit(u64{});
    default: throw Unmodelled();
  }
}

// Arithmetic on these wraps, and a signed value keeps its sign.
template <class T> u64 wide(T value) { return static_cast<u64>(value); }
template <class T> T high_product(T a, T b) {
  return static_cast<T>(static_cast<u128>(a) * static_cast<u128>(b) >> kBits<T>);
}
u64 low_bits(u32 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

i32 saturated(i64 value) {
  return static_cast<i32>(
      std::clamp<i64>(value, std::numeric_limits<i32>::min(), std::numeric_limits<i32>::max()));
}

// False unless the type is a pair of halves. `function` then gets each, extended to 64 bits.
template <class F> bool decode_halves(Decoder& in, F function) {
  if (in.last_type() == nullptr || in.last_type()->count != 2 || in.last_type()->bits != 16)
    return false;
  in.compute([function, type = in.take_type()](u64 a, u64 b) {
    const auto half = [&](int index) {
      const auto of = [&](u64 word) { return static_cast<i64>(type.extended(word >> 16 * index)); };
      return static_cast<u32>(function(of(a), of(b))) & 0xffff;
    };
    return half(1) << 16 | half(0);
  });
  return true;
}

// a + b or a - b, with the carry flag. `product` is 0 or 1 for mad's low or high half, else -1.
void decode_with_carry(Decoder& in, bool subtracts, int product) {
  const bool takes_carry = in.mnemonic().ends_with('c');
  const bool sets_carry = in.take("cc");
  with_integer(in, [&]<class T>(T) {
    using U = std::make_unsigned_t<T>;
    const Slot d = in.write();
    const Slot a = in.read();
    const Slot factor = product < 0 ? kTrue : in.read();
    const Slot b = in.read();
    in.execute([=](Context& thread) {
      const T x = thread.get<T>(a);
      const T y = thread.get<T>(factor);
      const u128 first =
          static_cast<U>(product == 1 ? wide(high_product(x, y)) : wide(x) * wide(y));
      const u128 second = u128{thread.get<U>(b)} + (takes_carry && thread.carry ? 1 : 0);
      const u128 result = subtracts ? first - second : first + second;
      if (sets_carry) thread.carry = result >> kBits<T> != 0;
      thread.set(d, static_cast<T>(result));
    });
  });
}

bool uses_carry(const Decoder& in) {
  return in.mnemonic().ends_with('c') ||
         in.statement().opcode.find(".cc") != std::string_view::npos;
}

template <class Op> void decode_sum(Decoder& in) {
  if (uses_carry(in)) return decode_with_carry(in, std::is_same_v<Op, std::minus<>>, -1);
  if (decode_halves(in, Op())) return;
  if (in.take("sat")) {
    in.require("s32");
    return in.compute([](i32 a, i32 b) { return saturated(Op()(i64{a}, i64{b})); });
  }
  with_integer(in, [&]<class T>(T) {
    in.compute([](T a, T b) { return static_cast<T>(Op()(wide(a), wide(b))); });
  });
}

void decode_mul(Decoder& in) {
  const int part = in.require_one_of({"lo", "hi", "wide"});
  with_integer(in, [&]<class T>(T) {
    if (part == 0) return in.compute([](T a, T b) { return static_cast<T>(wide(a) * wide(b)); });
    if (part == 1) return in.compute([](T a, T b) { return high_product(a, b); });
    in.compute([](T a, T b) { return wide(a) * wide(b); });
  });
}

void decode_mad(Decoder& in) {
  if (uses_carry(in)) return decode_with_carry(in, false, in.require_one_of({"lo", "hi"}));
  if (in.take("sat")) {
    in.require_all({"hi", "s32"});
    return in.compute([](i32 a, i32 b, i32 c) { return saturated(i64{high_product(a, b)} + c); });
  }
  const int part = in.require_one_of({"lo", "hi", "wide"});
  with_integer(in, [&]<class T>(T) {
    if (part == 0)
      return in.compute([](T a, T b, T c) { return static_cast<T>(wide(a) * wide(b) + wide(c)); });
    if (part == 1)
      return in.compute(
          [](T a, T b, T c) { return static_cast<T>(wide(high_product(a, b)) + wide(c)); });
    in.compute([](T a, T b, u64 c) { return (wide(a) * wide(b) + c) & low_bits(2 * kBits<T>); });
  });
}

// Of the low 24 bits of each factor. The high part starts at bit 16 of the product.
template <bool Adds> void decode_product24(Decoder& in) {
  const int shift = 16 * in.require_one_of({"lo", "hi"});
  const bool saturates = Adds && shift != 0 && in.take("sat");
  const Type factor{
      .name = {},
      .kind = in.require_one_of({"u32", "s32"}) == 1 ? Type::Kind::kSigned : Type::Kind::kUnsigned,
      .bits = 24};
  const auto product = [=](u64 a, u64 b) {
    return static_cast<i32>(factor.extended(a) * factor.extended(b) >> shift);
  };
  if (!Adds) return in.compute(product);
  in.compute([=](u64 a, u64 b, i32 c) {
    const i64 sum = i64{product(a, b)} + c;
    return saturates ? saturated(sum) : static_cast<i32>(sum);
  });
}

void decode_sad(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](T a, T b, T c) {
      return static_cast<T>(wide(c) + wide(std::max(a, b)) - wide(std::min(a, b)));
    });
  });
}

// PTX leaves a division by zero open. Compilers divide ahead of a branch, so it is no fault.
template <bool Remainder> void decode_division(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](T a, T b) {
      if (b == 0) return static_cast<T>(-1);
      if (std::is_signed_v<T> && b == static_cast<T>(-1))
        return static_cast<T>(Remainder ? 0 : 0 - wide(a));
      return static_cast<T>(Remainder ? a % b : a / b);
    });
  });
}

template <class Before> void decode_extreme(Decoder& in) {
  const bool relu = in.take("relu");
  if (decode_halves(in, [relu](i64 a, i64 b) {
        const i64 chosen = Before()(a, b) ? a : b;
        return relu ? std::max<i64>(chosen, 0) : chosen;
      }))
    return;
  with_integer(in, [&]<class T>(T) {
    const T least = relu ? 0 : std::numeric_limits<T>::min();
    in.compute([least](T a, T b) { return std::max(Before()(a, b) ? a : b, least); });
  });
}

template <bool OnlyIfNegative> void decode_negation(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](T a) { return OnlyIfNegative && a > 0 ? a : static_cast<T>(0 - wide(a)); });
  });
}

template <class Op> void decode_logic(Decoder& in) {
  if (in.take("pred")) return in.compute([](bool a, bool b) { return Op()(a, b) != 0; });
  with_integer(
      in, [&]<class T>(T) { in.compute([](T a, T b) { return static_cast<T>(Op()(a, b)); }); });
}

void decode_not(Decoder& in) {
  if (in.take("pred")) return in.compute([](bool a) { return !a; });
  with_integer(in, [&]<class T>(T) { in.compute([](T a) { return static_cast<T>(~a); }); });
}

void decode_cnot(Decoder& in) {
  with_integer(in, [&]<class T>(T) { in.compute([](T a) { return a == 0; }); });
}

u32 by_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; ++row) {
    if ((table >> row & 1) != 0)
      result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

void decode_lop3(Decoder& in) {
  in.require("b32");
  if (in.peek().kind != Operand::Kind::kPair)
    return in.compute(
        [](u32 a, u32 b, u32 c, u32 table) { return by_truth_table(a, b, c, table); });
  Combination combined(in);
  const std::pair<Slot, Slot> results = in.write_pair();
  const std::array sources{in.read(), in.read(), in.read(), in.read()};
  combined.read(in);
  in.execute([=](Context& thread) {
    std::array<u32, 4> words{};
    thread.gather(sources, words.data());
    const u32 result = std::apply(by_truth_table, words);
    thread.set(results.second, combined(thread, result != 0));
    thread.set(results.first, result);
  });
}

void decode_shl(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](T a, u32 by) { return static_cast<T>(by < kBits<T> ? wide(a) << by : 0); });
  });
}

void decode_shr(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](T a, u32 by) {
      return static_cast<T>(by < kBits<T> ? a >> by : a >> (kBits<T> - 1) >> 1);
    });
  });
}

// A count of bits in a word, by the instruction's mode.
auto take_count_mode(Decoder& in) {
  return [clamps = in.require_one_of({"wrap", "clamp"}) == 1](u32 count) {
    return clamps ? std::min(count, 32U) : count % 32;
  };
}

void decode_shf(Decoder& in) {
  const bool left = in.require_one_of({"l", "r"}) == 0;
  in.require("b32");
  in.compute([left, limited = take_count_mode(in)](u32 low, u32 high, u32 by) {
    return static_cast<u32>((u64{high} << 32 | low) >> (left ? 32 - limited(by) : limited(by)));
  });
}

void decode_bmsk(Decoder& in) {
  in.require("b32");
  in.compute([limited = take_count_mode(in)](u32 start, u32 count) {
    return static_cast<u32>(low_bits(limited(count)) << limited(start));
  });
}

template <class T> T field_of(T a, u32 start, u32 count) {
  if (count == 0) return 0;
  const u64 mask = low_bits(count);
  const u64 field = wide(start < kBits<T> ? a >> start : a >> (kBits<T> - 1) >> 1) & mask;
  const bool negative = std::is_signed_v<T> && (field >> (std::min(count, 64U) - 1) & 1) != 0;
  return static_cast<T>(negative ? field | ~mask : field);
}

void decode_bfe(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](T a, u8 start, u8 count) { return field_of(a, start, count); });
  });
}

void decode_szext(Decoder& in) {
  const auto limited = take_count_mode(in);
  with_integer(in, [&]<class T>(T) {
    in.compute([limited](T a, u32 count) { return field_of(a, 0, limited(count)); });
  });
}

void decode_bfi(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](T field, T into, u8 start, u8 count) {
      if (start >= kBits<T>) return into;
      const u64 mask = low_bits(count) << start;
      return static_cast<T>((wide(into) & ~mask) | (wide(field) << start & mask));
    });
  });
}

// The top bit of a selector spreads the byte's sign instead.
void decode_prmt(Decoder& in) {
  // A mode has four lists of selectors, of which the last operand picks one.
  static constexpr std::array<std::array<u16, 4>, 6> kModes{{{0x3210, 0x4321, 0x5432, 0x6543},
                                                             {0x5670, 0x6701, 0x7012, 0x0123},
                                                             {0x0000, 0x1111, 0x2222, 0x3333},
                                                             {0x3210, 0x3211, 0x3222, 0x3333},
                                                             {0x0000, 0x1110, 0x2210, 0x3210},
                                                             {0x1010, 0x3232, 0x1010, 0x3232}}};
  in.require("b32");
  const int mode = in.take_one_of({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"});
  in.compute([mode](u32 a, u32 b, u32 selectors) {
    if (mode >= 0) selectors = kModes[mode][selectors % 4];
    const auto bytes = bit_cast<std::array<u8, 8>>(std::array{a, b});
    std::array<u8, 4> result{};
    for (u8& byte : result) {
      byte = bytes[selectors % 8];
      if ((selectors & 8) != 0) byte = byte >= 0x80 ? 0xff : 0;
      selectors >>= 4;
    }
    return bit_cast<u32>(result);
  });
}

void decode_popc(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](std::make_unsigned_t<T> a) { return std::popcount(a); });
  });
}

void decode_clz(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](std::make_unsigned_t<T> a) { return std::countl_zero(a); });
  });
}

void decode_bfind(Decoder& in) {
  const bool from_top = in.take("shiftamt");
  with_integer(in, [&]<class T>(T) {
    in.compute([from_top](T a) {
      const u64 bits = std::cmp_less(a, 0) ? ~wide(a) : wide(a);
      const auto width = static_cast<u32>(std::bit_width(bits));
      return from_top && width > 0 ? kBits<T> - width : width - 1;
    });
  });
}

// The place of the `offset`th set bit from `base`, upward or downward.
void decode_fns(Decoder& in) {
  in.require("b32");
  in.compute([](u32 mask, u32 base, i32 offset) {
    constexpr u32 kNone = ~0U;
    if (offset == 0) return base < 32 && (mask >> base & 1) != 0 ? base : kNone;
    const int step = offset > 0 ? 1 : -1;
    for (u32 place = base; place < 32; place += step) {
      if ((mask >> place & 1) == 0) continue;
      offset -= step;
      if (offset == 0) return place;
    }
    return kNone;
  });
}

void decode_brev(Decoder& in) {
  with_integer(in, [&]<class T>(T) {
    in.compute([](T a) {
      u64 result = 0;
      for (u32 bit = 0; bit < kBits<T>; ++bit) result = result << 1 | (wide(a) >> bit & 1);
      return static_cast<T>(result);
    });
  });
}

// dp4a multiplies four bytes by four, and dp2a two halves by two of the bytes.
template <int Terms> void decode_dot(Decoder& in) {
  const u32 first_byte = Terms == 2 ? 2 * in.require_one_of({"lo", "hi"}) : 0;
  const bool a_signed = in.take_type().is_signed();
  const bool b_signed = in.take_type().is_signed();
  in.compute([=](u32 a, u32 b, u32 sum) {
    const auto part = [](u32 word, bool is_signed, u32 index, u32 bits) {
      return is_signed ? static_cast<u32>(field_of(static_cast<i32>(word), index * bits, bits))
                       : field_of(word, index * bits, bits);
    };
    for (u32 i = 0; i < Terms; ++i)
      sum += part(a, a_signed, i, 32 / Terms) * part(b, b_signed, first_byte + i, 8);
    return sum;
  });
}

// The outcomes for which it holds, as bits: less, equal and greater.
u32 take_integer_relation(Decoder& in) {
  constexpr std::array<u32, 10> kOutcomes{2, 5, 1, 3, 4, 6, 1, 3, 4, 6};
  return kOutcomes[in.require_one_of({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"})];
}

template <class T> bool is_among(u32 outcomes, T a, T b) {
  return (outcomes >> (static_cast<int>(a >= b) + static_cast<int>(a > b)) & 1) != 0;
}

void decode_setp(Decoder& in) {
  const u32 outcomes = take_integer_relation(in);
  with_integer(in, [&]<class T>(T) {
    set_predicates<T>(in, [outcomes](T a, T b) { return is_among(outcomes, a, b); });
  });
}

void decode_set(Decoder& in) {
  const u32 outcomes = take_integer_relation(in);
  const Type& result = in.take_type();
  const Type& type = in.take_type();
  if (type.count != 1) throw Unmodelled();
  set_values(in, result, 1, [outcomes, type](u64 x, u64 y, int /*index*/) {
    const u64 a = type.extended(x);
    const u64 b = type.extended(y);
    return type.is_signed() ? is_among(outcomes, static_cast<i64>(a), static_cast<i64>(b))
                            : is_among(outcomes, a, b);
  });
}

constexpr auto kIntegerInstructions = std::to_array<Mnemonic>({
    {"add", decode_sum<std::plus<>>},
    {"addc", decode_sum<std::plus<>>},
    {"sub", decode_sum<std::minus<>>},
    {"subc", decode_sum<std::minus<>>},
    {"mul", decode_mul},
    {"mad", decode_mad},
    {"madc", decode_mad},
    {"mul24", decode_product24<false>},
    {"mad24", decode_product24<true>},
    {"sad", decode_sad},
    {"div", decode_division<false>},
    {"rem", decode_division<true>},
    {"min", decode_extreme<std::less<>>},
    {"max", decode_extreme<std::greater<>>},
    {"neg", decode_negation<false>},
    {"abs", decode_negation<true>},
    {"and", decode_logic<std::bit_and<>>},
    {"or", decode_logic<std::bit_or<>>},
    {"xor", decode_logic<std::bit_xor<>>},
    {"not", decode_not},
    {"cnot", decode_cnot},
    {"lop3", decode_lop3},
    {"shl", decode_shl},
    {"shr", decode_shr},
    {"shf", decode_shf},
    {"bmsk", decode_bmsk},
    {"bfe", decode_bfe},
    {"szext", decode_szext},
    {"bfi", decode_bfi},
    {"prmt", decode_prmt},
    {"popc", decode_popc},
    {"clz", decode_clz},
    {"bfind", decode_bfind},
    {"fns", decode_fns},
    {"brev", decode_brev},
    {"dp2a", decode_dot<2>},
    {"dp4a", decode_dot<4>},
    {"set", decode_set},
    {"setp", decode_setp},
});

}  // namespace

std::span<const Mnemonic> integer_instructions() { return kIntegerInstructions; }

}  // namespace tilepipe::sim::ptx
