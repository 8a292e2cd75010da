// Atomics and fences.
#include <cmath>
#include <cstring>

#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

Ordering take_ordering(Decoder& in, bool orders_by_default) {
  const int order = in.take_one_of({"relaxed", "acquire", "release", "acq_rel", "sc"});
  const bool both = order >= 3 || (order < 0 && orders_by_default);
  return {both || order == 1, both || order == 2, take_scope(in).value_or(sim::Scope::kDevice)};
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

  // A NaN loses to a number.
  u64 extreme_floats(u64 old, u64 b) const {
    u64 result = 0;
    for (int i = 0; i < type.count; ++i) {
      const double x = widen(type, type.part(old, i));
      const double y = widen(type, type.part(b, i));
      result |= narrow(type, op == kMin ? std::fmin(x, y) : std::fmax(x, y)) << i * type.bits;
    }
    return result;
  }

  u64 updated(u64 old, u64 b, u64 c, AddressSpace space) const {
    if (type.is_float()) return op == kAdd ? add_floats(old, b, space) : extreme_floats(old, b);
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
  const Ordering ordering = take_ordering(in, false);
  const Space space = in.take_space();
  const u32 count = 1U << (1 + in.take_one_of({"v2", "v4", "v8"}));
  if (type.is_float() && type.bits == 16) in.require("noftz");
  const Atomic::Op last = !type.is_float()               ? Atomic::kDecrement
                          : count > 1 && type.bits == 16 ? Atomic::kMax
                                                         : Atomic::kAdd;
  if (type.bits < 16 || type.bytes() > sizeof(u64) || count * type.bytes() > kCellBytes ||
      atomic.op > last)
    throw Unmodelled();
  const Slots d = in.mnemonic() == "atom" ? in.write_vector(count) : Slots(count, kSink);
  const Address at = in.address(space);
  const Slots b = in.read_vector(count);
  const Slot c = atomic.op == Atomic::kCompareAndSwap ? in.read() : kTrue;
  if (take_cache_hints(in)) in.read();
  in.execute([=](Context& thread) {
    const size_t each = atomic.type.bytes();
    const MemoryOperand word = thread.atomic_operand(at, count * atomic.type.bytes());
    std::array<u64, 8> old{};
    const auto update = [&](u8* bytes) {
      for (size_t i = 0; i < count; ++i) {
        std::memcpy(&old[i], bytes + i * each, each);
        const u64 value =
            atomic.updated(old[i], thread.get<u64>(b[i]), thread.get<u64>(c), word.space);
        std::memcpy(bytes + i * each, &value, each);
      }
    };
    thread.machine().with_units([&](Hardware& units) {
      units.atomics.access(word, AtomicUnit::Use::kUpdate, ordering, update, thread.site());
    });
    for (size_t i = 0; i < count; ++i) thread.set(d[i], old[i]);
  });
}

void decode_proxy_fence(Decoder& in) {
  if (in.take("tensormap::generic") || in.take("alias")) {
    // Neither a tensor map's cache nor aliased addresses are modelled.
    take_ordering(in, false);
    if (in.has_operand()) {
      in.address(Space::kGeneric);
      in.immediate();
    }
    return in.execute([](Context& /*thread*/) {});
  }
  if (in.take("async::generic")) {
    take_ordering(in, false);
    in.require_one_of({"sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
    return in.execute([](Context& thread) { thread.machine().fence_proxy_async(); });
  }
  in.require("async");
  const Space space = in.take_space();  // With none, it covers both.
  const bool shared = space == Space::kShared || space == Space::kCluster;
  if (!shared && space != Space::kGlobal && space != Space::kGeneric) throw Unmodelled();
  in.execute([=](Context& thread) {
    if (space != Space::kGlobal) thread.machine().fence_proxy_async();
    if (!shared) thread.machine().fence_proxy_async_global();
  });
}

void decode_fence(Decoder& in) {
  if (in.take("mbarrier_init")) {
    in.require_all({"release", "cluster"});
    return in.execute([](Context& thread) { thread.machine().fence_mbarrier_init(); });
  }
  if (in.take("proxy")) return decode_proxy_fence(in);
  in.take_one_of({"sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
  in.execute([ordering = take_ordering(in, true)](Context& thread) {
    thread.machine().with_units([&](Hardware& units) { units.atomics.fence(ordering); });
  });
}

constexpr auto kAtomicInstructions = std::to_array<Mnemonic>({
    {"atom", decode_atomic},
    {"red", decode_atomic},
    {"fence", decode_fence},
    {"membar", decode_fence},
});

}  // namespace

std::span<const Mnemonic> atomic_instructions() { return kAtomicInstructions; }

}  // namespace tilepipe::sim::ptx
