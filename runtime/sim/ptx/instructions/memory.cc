// Addresses, loads, stores, atomics and the matrix moves.
#include <algorithm>
#include <cstring>

#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

using isa::detail::AtomicOp;

// The values that one access moves.
struct Access {
  static constexpr size_t kMaxBytes = 64;

  explicit Access(Decoder& in)
      : space(in.take_space()),
        count(1U << (1 + in.take_one_of({"v2", "v4", "v8"}))),
        type(in.take_type()),
        non_coherent(in.take("nc")) {
    if (type.bits < 8 || type.bytes() > sizeof(u64)) throw Unmodelled();
    in.take_one_of({"weak", "volatile"});
    // Hints for the caches, which change no value.
    in.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
    in.take_prefixed("L1::");
    in.take_one_of({"L2::64B", "L2::128B", "L2::256B"});
  }

  bool is_global_word() const { return count == 1 && type.bytes() == 4; }

  void load(Context& thread, const Address& from, std::span<const Slot> to) const {
    std::array<u8, kMaxBytes + sizeof(u64)> bytes{};
    const u32 each = type.bytes();
    thread.load(from, bytes.data(), count * each, non_coherent);
    for (size_t i = 0; i < count; ++i) {
      u64 value = 0;
      std::memcpy(&value, &bytes[i * each], sizeof value);
      thread.set(to[i],
                 type.count == 1 ? type.extended(value) : value & ~u64{0} >> (64 - 8 * each));
    }
  }
  void store(Context& thread, const Address& to, std::span<const Slot> from) const {
    std::array<u8, kMaxBytes + sizeof(u64)> bytes{};
    const u32 each = type.bytes();
    for (size_t i = 0; i < count; ++i)
      std::memcpy(&bytes[i * each], thread.slots() + from[i], sizeof(u64));
    thread.store(to, bytes.data(), count * each);
  }

  Space space;
  u32 count;
  Type type;
  bool non_coherent;
};

// The machine orders single words, for the whole device.
bool take_order(Decoder& in, std::string_view order, const Access& access) {
  if (!in.take(order)) return false;
  in.require_one_of({"gpu", "sys"});
  if (!access.is_global_word()) throw Unmodelled();
  return true;
}

void decode_ld(Decoder& in) {
  const Access access(in);
  const Slots to = in.write_vector(access.count);
  const Address from = in.address(access.space);
  if (!take_order(in, "acquire", access))
    return in.execute([=](Context& thread) { access.load(thread, from, to); });
  in.execute([=](Context& thread) {
    const u32 value =
        thread.machine().atomic(AtomicOp::kLoadAcquire, thread.global(from), 0, thread.site());
    thread.set(to[0], access.type.extended(value));
  });
}

void decode_st(Decoder& in) {
  const Access access(in);
  const Address to = in.address(access.space);
  const Slots from = in.read_vector(access.count);
  if (in.take("async")) {
    in.require("mbarrier::complete_tx::bytes");
    return in.execute([=, barrier = in.address(access.space)](Context& thread) {
      access.store(thread, to, from);
      thread.machine().mbarrier_update(thread.shared(barrier),
                                       {.complete_bytes = access.count * access.type.bytes()},
                                       thread.site());
    });
  }
  if (!take_order(in, "release", access))
    return in.execute([=](Context& thread) { access.store(thread, to, from); });
  in.execute([=](Context& thread) {
    thread.machine().atomic(AtomicOp::kStoreRelease, thread.global(to), thread.get<u32>(from[0]),
                            thread.site());
  });
}

void decode_cvta(Decoder& in) {
  const bool to_space = in.take("to");
  const Space space = in.take_space();
  in.require("u64");
  if (space == Space::kGlobal || space == Space::kConstant)
    return in.compute([](u64 a) { return a; });
  if (space == Space::kGeneric) throw Unmodelled();
  const bool is_shared = space == Space::kShared || space == Space::kCluster;
  const u64 window = to_space ? 0 : is_shared ? kSharedWindow : kPrivateWindow;
  in.compute([window](u32 a) { return window + a; });
}

void decode_mapa(Decoder& in) {
  const u64 window = in.take("shared::cluster") ? 0 : kSharedWindow;
  in.require_one_of({"u32", "u64"});
  const Slot d = in.write();
  const Slot address = in.read();
  in.execute([=, rank = in.read()](Context& thread) {
    thread.set(d, window + thread.machine().map_to_block(thread.get<u32>(address),
                                                         thread.get<int>(rank), thread.site()));
  });
}

struct Atomic {
  enum Op : u8 {
    kAdd,
    kMin,
    kMax,
    kAnd,
    kOr,
    kXor,
    kExchange,
    kCompareAndSwap,
    kIncrement,
    kDecrement
  };

  u64 add_floats(u64 old, u64 b, AddressSpace space) const {
    if (type.bits == 64) return bit_cast<u64>(bit_cast<double>(old) + bit_cast<double>(b));
    // In global memory the card flushes an f32's subnormals.
    const auto value_of = [&](u64 bits) {
      return type.bits == 32 && space == AddressSpace::kGlobal ? flushed(type, widen(type, bits))
                                                               : widen(type, bits);
    };
    u64 result = 0;
    for (int i = 0; i < type.count; ++i) {
      const double sum = sum_to_odd(value_of(type.part(old, i)), value_of(type.part(b, i)),
                                    Rounding::kNearestEven);
      result |= narrow(type, value_of(narrow(type, sum))) << i * type.bits;
    }
    return result;
  }

  u64 updated(u64 old, u64 b, u64 c, AddressSpace space) const {
    if (type.is_float()) return add_floats(old, b, space);
    old = type.extended(old);
    b = type.extended(b);
    const bool less = type.is_signed() ? static_cast<i64>(old) < static_cast<i64>(b) : old < b;
    switch (op) {
      case kAdd: return old + b;
      case kMin: return less ? old : b;
      case kMax: return less ? b : old;
      case kAnd: return old & b;
      case kOr: return old | b;
      case kXor: return old ^ b;
      case kExchange: return b;
      case kCompareAndSwap: return old == b ? c : old;
      case kIncrement: return less ? old + 1 : 0;
      default: return old == 0 || old > b ? b : old - 1;
    }
  }

  Op op;
  Type type;
};

void decode_atomic(Decoder& in) {
  const Atomic atomic{static_cast<Atomic::Op>(in.require_one_of(
                          {"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"})),
                      in.take_type()};
  const Type& type = atomic.type;
  const bool orders = in.take_one_of({"relaxed", "acq_rel"}) == 1;
  const Space space = in.take_space();
  in.take_one_of({"gpu", "sys"});
  if (space == Space::kShared) in.take_one_of({"cta", "cluster"});
  if (type.is_float() && type.bits == 16) in.require("noftz");
  if (type.bits < 16 || type.bytes() > sizeof(u64) ||
      ((type.is_float() || orders) && atomic.op != Atomic::kAdd) ||
      (orders && (type.is_float() || type.bits != 32)))
    throw Unmodelled();
  const Slot d = in.mnemonic() == "atom" ? in.write() : kSink;
  const Address at = in.address(space);
  const Slot b = in.read();
  const Slot c = atomic.op == Atomic::kCompareAndSwap ? in.read() : kTrue;
  in.execute([=](Context& thread) {
    Seam& machine = thread.machine();
    if (orders) {
      return thread.set(d, machine.atomic(AtomicOp::kAddAcquireRelease, thread.global(at),
                                          thread.get<u32>(b), thread.site()));
    }
    const isa::detail::MemoryOperand word = thread.atomic_operand(at, atomic.type.bytes());
    const auto update = [&](u64 old) {
      return atomic.updated(old, thread.get<u64>(b), thread.get<u64>(c), word.space);
    };
    const auto through = [](u64 old, u64 function) {
      return (*bit_cast<decltype(&update)>(function))(old);
    };
    thread.set(d, machine.atomic_update(word, through, bit_cast<u64>(&update), thread.site()));
  });
}

void decode_matrix_move(Decoder& in) {
  in.require_all({"sync", "aligned"});
  const isa::detail::MatrixMove form{.store = in.mnemonic() == "stmatrix",
                                     .transposed = in.take("trans"),
                                     .count = 1 << in.require_one_of({"x1", "x2", "x4"}),
                                     .spreads_nibbles = in.take("m8n16")};
  if (form.spreads_nibbles) {
    in.require_all({"b8x16", "b4x16_p64"});
    if (form.store || form.transposed) throw Unmodelled();
  } else {
    in.require_all({"m8n8", "b16"});
  }
  const Slots to = form.store ? Slots() : in.write_vector(form.count);
  const Address row = in.address(in.take_space());
  in.execute([=, from = form.store ? in.read_vector(form.count) : Slots()](Context& thread) {
    std::array<u32, 4> registers{};
    thread.gather(from, registers.data());
    isa::detail::MatrixMove move = form;
    if (thread.lane() < 8 * form.count) move.address = thread.shared(row);
    move.registers = registers.data();
    thread.machine().move_matrices(move, thread.site());
    thread.scatter(registers.data(), to);
  });
}

constexpr auto kMemoryInstructions = std::to_array<Mnemonic>({
    {"ld", decode_ld},
    {"st", decode_st},
    {"cvta", decode_cvta},
    {"mapa", decode_mapa},
    {"atom", decode_atomic},
    {"red", decode_atomic},
    {"ldmatrix", decode_matrix_move},
    {"stmatrix", decode_matrix_move},
});

}  // namespace

std::span<const Mnemonic> memory_instructions() { return kMemoryInstructions; }

}  // namespace tilepipe::sim::ptx
