// Moves, selections and conversions between registers.
#include <algorithm>
#include <bit>
#include <cmath>

#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

void decode_packing(Decoder& in, const Type& type) {
  const bool unpacks = in.peek().kind == Operand::Kind::kVector;
  const size_t count = in.statement().operands[unpacks ? 0 : 1].items.size();
  if (count != 1 && count != 2 && count != 4) throw Unmodelled();
  const Type part{.name = {}, .bits = type.bits / static_cast<int>(count)};
  if (unpacks) {
    const Slots parts = in.write_vector(count);
    return in.execute([=, whole = in.read()](Context& thread) {
      const u64 word = thread.get<u64>(whole);
      for (int i = 0; const Slot slot : parts) thread.set(slot, part.part(word, i++));
    });
  }
  const Slot whole = in.write();
  in.execute([=, parts = in.read_vector(count)](Context& thread) {
    u64 word = 0;
    for (int i = 0; const Slot slot : parts)
      word |= part.part(thread.get<u64>(slot), 0) << part.bits * i++;
    thread.set(whole, word);
  });
}

// Gives `read(thread)` to the first operand, in place of the second.
template <class F> bool move_from(Decoder& in, const Type& type, F read) {
  const Slot d = in.write();
  in.next();
  in.execute([=](Context& thread) { thread.set(d, type.part(read(thread), 0)); });
  return true;
}

// False unless `name` is a special register that has no slot of its own.
bool decode_special_read(Decoder& in, const Type& type, std::string_view name) {
  const int shift = name.ends_with("_hi") ? 32 : 0;
  if (name == "%globaltimer" || name == "%globaltimer_lo" || name == "%globaltimer_hi")
    return move_from(in, type,
                     [shift](Context& thread) { return thread.machine().global_timer() >> shift; });
  if (name == "%clock" || name == "%clock64" || name == "%clock_hi")
    return move_from(in, type,
                     [shift](Context& thread) { return thread.machine().thread().time >> shift; });
  if (name == "%total_smem_size") {
    return move_from(in, type, [](Context& thread) {
      constexpr u64 kAllocationBytes = 128;
      return round_up<u64>(thread.machine().core().smem_bytes, kAllocationBytes);
    });
  }
  if (name == "%nwarpid") {
    return move_from(in, type, [](Context& thread) {
      return thread.machine().core().architecture.threads_per_sm / kWarpThreads;
    });
  }
  return false;
}

void decode_mov(Decoder& in) {
  const Type& type = in.take_type();
  const std::vector<Operand>& operands = in.statement().operands;
  if (operands.size() != 2 || type.bytes() > sizeof(u64)) throw Unmodelled();
  if (operands[0].kind == Operand::Kind::kVector || operands[1].kind == Operand::Kind::kVector) {
    if (type.bits < 16) throw Unmodelled();
    return decode_packing(in, type);
  }
  if (decode_special_read(in, type, operands[1].name)) return;
  in.compute([](u64 a) { return a; });
  Details& details = in.details();
  details.is_move = type.bytes() == 4 && !details.reads.empty() && !details.writes.empty();
}

void decode_selp(Decoder& in) {
  in.take_type();
  in.compute([](u64 a, u64 b, bool first) { return first ? a : b; });
}

void decode_slct(Decoder& in) {
  const bool flushes = in.take("ftz");
  in.take_type();
  const Slot d = in.write();
  const Slot a = in.read();
  const Slot b = in.read();
  const Type& type = in.take_type();
  if (type.name != "s32" && type.name != "f32") throw Unmodelled();
  in.execute([=, c = in.read()](Context& thread) {
    const double value = type.is_float() ? double{thread.get<float>(c)} : thread.get<i32>(c);
    const bool first = (flushes && type.is_float() ? flushed(type, value) : value) >= 0;
    thread.set(d, thread.get<u64>(first ? a : b));
  });
}

// Two integers, clamped to a few bits each, below what is left of a third.
void decode_cvt_pack(Decoder& in) {
  const int which = in.require_one_of({"u2", "s2", "u4", "s4", "u8", "s8", "u16", "s16"});
  in.require_all({"sat", "s32"});
  const int bits = 2 << which / 2;
  const i32 least = which % 2 == 1 ? -(1 << (bits - 1)) : 0;
  const auto pair = [=](i32 high, i32 low) {
    const i32 mask = (1 << bits) - 1;
    const auto clamped = [&](i32 a) -> u32 { return std::clamp(a, least, least + mask) & mask; };
    return clamped(high) << bits | clamped(low);
  };
  if (bits == 16) return in.compute(pair);
  in.require("b32");
  in.compute([=](i32 high, i32 low, u32 rest) { return rest << 2 * bits | pair(high, low); });
}

void between_integers(Decoder& in, const Type& to, const Type& from) {
  if (!in.take("sat"))
    return in.compute([to, from](u64 a) { return to.extended(from.extended(a)); });
  const u64 largest = ~u64{0} >> (64 - to.bits + (to.is_signed() ? 1 : 0));
  const i64 least = to.is_signed() ? -static_cast<i64>(largest) - 1 : 0;
  in.compute([=](u64 a) {
    const u64 value = from.extended(a);
    const bool negative = from.is_signed() && static_cast<i64>(value) < 0;
    return negative ? static_cast<u64>(std::max(static_cast<i64>(value), least))
                    : std::min(value, largest);
  });
}

struct Conversion {
  explicit Conversion(Decoder& in) : to(in.take_type()), from(in.take_type()) {
    if (!to.is_float() && !from.is_float()) return;
    const int whole = in.take_one_of({"rni", "rzi", "rmi", "rpi"});
    to_whole = whole >= 0;
    rounding = static_cast<Rounding>(
        to_whole ? whole : std::max(in.take_one_of({"rn", "rz", "rm", "rp", "rna"}), 0));
    flushes = in.take("ftz");
    saturates = in.take("sat");
    relu = in.take("relu");
    finite = in.take("satfinite");
  }

  double read(u64 word, int index) const {
    if (!from.is_float()) {
      const u64 value = from.extended(word);
      const bool negative = from.is_signed() && static_cast<i64>(value) < 0;
      const u64 size = negative ? 0 - value : value;
      const double result = to.bits == 64 ? static_cast<double>(size) : integer_to_odd(size);
      return negative ? -result : result;
    }
    double value = widen(from, from.part(word, index));
    if (flushes && from.bits == 32) value = flushed(from, value);
    return to_whole ? round_to_integer(value, rounding) : value;
  }

  // From an integer of 64 bits, in any direction but to the nearest.
  double directed_to_f64(u64 word) const {
    const bool negative = from.is_signed() && static_cast<i64>(word) < 0;
    const u64 size = negative ? 0 - word : word;
    const int excess = std::max(static_cast<int>(std::bit_width(size)) - 53, 0);
    const bool away = size >> excess << excess != size &&
                      rounding == (negative ? Rounding::kDown : Rounding::kUp);
    const double result =
        std::ldexp(static_cast<double>((size >> excess) + (away ? 1 : 0)), excess);
    return negative ? -result : result;
  }

  u64 write_float(double value) const {
    if (saturates) value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value <= 0) value = 0;
    const u64 bits = narrow(to, value, rounding, finite);
    return flushes && to.bits == 32 ? narrow(to, flushed(to, widen(to, bits))) : bits;
  }

  // Clamped. NaN gives 0, but the top bit alone where either type has 64 bits.
  u64 write_integer(double value) const {
    const u64 top = u64{1} << (to.bits - 1);
    if (std::isnan(value)) return to.bits == 64 || from.bits == 64 ? to.extended(top) : 0;
    const double limit = static_cast<double>(top) * (to.is_signed() ? 1 : 2);
    if (value >= limit) return to.is_signed() ? top - 1 : top - 1 + top;
    if (!to.is_signed()) return value > 0 ? static_cast<u64>(value) : 0;
    return static_cast<u64>(static_cast<i64>(std::max(value, -limit)));
  }

  Type to;
  Type from;
  Rounding rounding = Rounding::kNearestEven;
  bool to_whole = false;
  bool flushes = false;
  bool saturates = false;
  bool relu = false;
  bool finite = false;
};

// `random` is added to the bits of an f32 that the new type has no room for.
u64 rounded_by_chance(Conversion how, float value, u32 random) {
  how.rounding = Rounding::kTowardZero;
  const u64 toward_zero = how.write_float(value);
  how.rounding = value < 0 ? Rounding::kDown : Rounding::kUp;
  const u64 away = how.write_float(value);
  if (away == toward_zero) return away;
  // The largest number has no finite neighbour, and steps as far as the one before it.
  const double near = widen(how.to, toward_zero);
  const double far = widen(how.to, away);
  const double step = std::isinf(far) ? near - widen(how.to, toward_zero - 1) : far - near;
  const int dropped = how.from.mantissa_bits - how.to.mantissa_bits;
  const double chance = std::ldexp(random % (1U << dropped), -dropped);
  return (value - near) / step + chance >= 1 ? away : toward_zero;
}

void decode_stochastic(Decoder& in, const Conversion& how) {
  if (how.from.name != "f32" || !how.to.is_float() || how.to.bits != 16 || how.to.count != 2)
    throw Unmodelled();
  in.compute([how](float high, float low, u32 random) {
    return rounded_by_chance(how, high, random >> 16) << 16 | rounded_by_chance(how, low, random);
  });
}

void decode_cvt(Decoder& in) {
  if (in.take("pack")) return decode_cvt_pack(in);
  const Conversion how(in);
  if (in.take("rs")) return decode_stochastic(in, how);
  const Type& to = how.to;
  const Type& from = how.from;
  const auto is_value = [](const Type& type) {
    return type.is_float() || (type.count == 1 && type.bits >= 8);
  };
  if (!is_value(to) || !is_value(from) || to.count < from.count) throw Unmodelled();
  if (!to.is_float() && !from.is_float()) return between_integers(in, to, from);
  if (!to.is_float()) return in.compute([how](u64 a) { return how.write_integer(how.read(a, 0)); });
  if (!from.is_float() && to.bits == 64 && from.bits == 64 &&
      how.rounding != Rounding::kNearestEven)
    return in.compute([how](u64 a) { return how.directed_to_f64(a); });
  if (to.name == "tf32" && how.rounding == Rounding::kNearestAway) {
    // The card adds and masks, which leaves a NaN's upper bits as they are.
    return in.compute([how](u32 a) {
      const double value = how.read(a, 0);
      return std::isnan(value) ? u64{a} >> 13 << 13 : how.write_float(value);
    });
  }
  if (from.name == "bf16" && to.name == "f32" && !how.flushes && !how.saturates)
    return in.compute([](u32 a) { return a << 16; });
  if (to.count == 2 && from.count == 1) {
    return in.compute([how](u64 high, u64 low) {
      return how.write_float(how.read(high, 0)) << how.to.bits | how.write_float(how.read(low, 0));
    });
  }
  in.compute([how](u64 a) {
    u64 result = 0;
    for (int i = 0; i < how.to.count; ++i)
      result |= how.write_float(how.read(a, i)) << i * how.to.bits;
    return result;
  });
}

constexpr auto kConversionInstructions = std::to_array<Mnemonic>(
    {{"mov", decode_mov}, {"selp", decode_selp}, {"slct", decode_slct}, {"cvt", decode_cvt}});

}  // namespace

std::span<const Mnemonic> conversion_instructions() { return kConversionInstructions; }

}  // namespace tilepipe::sim::ptx
