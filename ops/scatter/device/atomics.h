// Atomics that obey `DeterministicMode`, as members of a kernel's `Params`. Such a kernel is
// started by `launch_with_atomics`.
//
//   struct Params { GlobalPtr<const float> x; Accumulator<float> total; Counter count;
//                   OutputView<float> kept; };
//   TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
//     const float x = (p.x + i).load();
//     p.total.add(i, 0, x);
//     if (x > 0) p.kept.store(p.count.add(i, 0, 1), x);
//   }
//
// `thread` is the logical thread, usually the item: it sets the order, so no two threads of the GPU
// may use the same one. `index` counts the array's elements in row-major order. One outside the
// array is skipped and reported.
#pragma once

#include <tilepipe/ops/scatter/device/detail/handle.h>
#include <tilepipe/runtime/isa/options.h>

namespace tilepipe {
namespace detail {

// A module that promises something has no other path. In any other the mode can still be turned on.
constexpr bool uses_hardware(AtomicPass pass) {
  return kModuleOptions.deterministic == DeterministicMode::kNotGuaranteed &&
         pass == AtomicPass::kDirect;
}

}  // namespace detail

// An array that threads combine values into, by one family of operations. Nothing is returned,
// since with a promise the floats are recorded, and applied only after the kernel. Integers need no
// order, and always use the hardware. So a kernel must not store to a float that it has updated.
//
// `Records` is how many values a thread gives on average. Each component of a vector is one.
template <class T, Combine Op = Combine::kAdd, int Records = 1> class Accumulator {
 public:
  static_assert(Records >= 1, "An accumulator declares one or more records for each thread.");
  static constexpr detail::ArrayFacts kFacts{detail::ArrayFacts::Kind::kAccumulator, kDTypeOf<T>,
                                             Op, Records};

  // In elements.
  constexpr i64 size() const { return handle.size; }

#define TILEPIPE_ACCUMULATE(name, family, negated)                                                 \
  TILEPIPE_DEVICE void name(i64 thread, i64 index, T value, Site site = Site::here()) const {      \
    static_assert(Op == Combine::family,                                                           \
                  "An array takes one family of atomics: declare Accumulator<T, Combine::" #family \
                  "> for " #name ".");                                                             \
    apply(thread, index, (negated) ? isa::negate(value) : value, site);                            \
  }                                                                                                \
  template <int N>                                                                                 \
  TILEPIPE_DEVICE void name(i64 thread, i64 index, const Vector<T, N>& value,                      \
                            Site site = Site::here()) const {                                      \
    TILEPIPE_UNROLL                                                                                \
    for (int i = 0; i < N; ++i)                                                                    \
      name(thread, static_cast<i64>(static_cast<u64>(index) * N + i), value[i], site);             \
  }
  // Each combines `value` into element `index`, or a vector into the N elements from index * N.
  TILEPIPE_ACCUMULATE(add, kAdd, false)
  TILEPIPE_ACCUMULATE(sub, kAdd, true)
  TILEPIPE_ACCUMULATE(min, kMin, false)
  TILEPIPE_ACCUMULATE(max, kMax, false)
  TILEPIPE_ACCUMULATE(bit_and, kAnd, false)
  TILEPIPE_ACCUMULATE(bit_or, kOr, false)
  TILEPIPE_ACCUMULATE(bit_xor, kXor, false)
#undef TILEPIPE_ACCUMULATE

  detail::AtomicHandle handle;  // For the launch to fill.

 private:
  TILEPIPE_DEVICE void apply(i64 thread, i64 index, T value, Site site) const {
    if (handle.muted() || !handle.admits(thread, index, site)) return;
    if (!is_float(kDTypeOf<T>) || detail::uses_hardware(handle.pass))
      return isa::red<Op>(GlobalPtr<T>{handle.address} + index, value, site);
    isa::detail::defer_update((GlobalPtr<T>{handle.address} + index).address, sizeof(T), site);
    // A thread's later records get later places, and the sort is stable.
    const u64 place = isa::atom<Combine::kAdd>(handle.cursor, 1);
    if (place >= handle.capacity)
      return handle.overflow(place + 1, place / static_cast<u64>(handle.threads) + 1);
    const auto at = static_cast<i64>(place);
    (GlobalPtr<u64>{handle.keys} + at)
        .store(static_cast<u64>(index) << handle.thread_bits | thread);
    if constexpr (sizeof(T) > sizeof(u32)) (GlobalPtr<T>{handle.values} + at).store(value);
    (handle.payloads + at)
        .store(sizeof(T) > sizeof(u32) ? static_cast<u32>(place) : detail::to_payload(value));
  }
};

// i32 counters whose value before each addition is used, as a slot. With a promise the kernel runs
// twice: first to record the additions, which all return 0, and then with their values in the order
// of the threads. So what a thread adds, and where, must depend on no returned value and on nothing
// that the kernel writes. A thread makes at most `Calls` additions.
template <int Calls> struct CounterOf {
  static_assert(Calls >= 1, "A counter declares one or more calls for each thread.");
  static constexpr detail::ArrayFacts kFacts{detail::ArrayFacts::Kind::kCounter, DType::kI32,
                                             Combine::kAdd, Calls};

  // How many counters there are.
  constexpr i64 size() const { return handle.size; }

  // Returns the counter's value before the addition.
  TILEPIPE_DEVICE i32 add(i64 thread, i64 index, i32 amount, Site site = Site::here()) const {
    const bool counting = handle.pass == detail::AtomicPass::kCounting;
    if ((!counting && handle.muted()) || !handle.admits(thread, index, site)) return 0;
    if (detail::uses_hardware(handle.pass))
      return isa::atom<Combine::kAdd>(GlobalPtr<i32>{handle.address} + index, amount, site);
    const u32 call = (handle.calls + thread).load(site);
    (handle.calls + thread).store(call + 1, site);
    const i64 place = thread * handle.capacity + call;
    const detail::Reservation asked{static_cast<u32>(index), amount};
    if (!counting) return answer(place, call < handle.capacity, asked);
    if (call >= handle.capacity) {
      handle.overflow(call + u64{1}, call + u64{1});
    } else {
      (handle.reservations + place).store(asked);
      (GlobalPtr<u32>{handle.keys} + place).store(asked.index);
      (handle.payloads + place).store(static_cast<u32>(place));
    }
    return 0;
  }

  // Happens in both passes, and counts as coming before every addition.
  TILEPIPE_DEVICE void store(i64 index, i32 value, Site site = Site::here()) const {
    if (handle.holds(index, -1, site)) (GlobalPtr<i32>{handle.address} + index).store(value, site);
  }

  detail::AtomicHandle handle;  // For the launch to fill.

 private:
  TILEPIPE_DEVICE i32 answer(i64 place, bool recorded, detail::Reservation asked) const {
    if (recorded && bit_cast<u64>((handle.reservations + place).load()) == bit_cast<u64>(asked))
      return (handle.answers + place).load();
    handle.faults.raise(detail::FaultLog::kDiverged, 1);
    handle.fail();
    return 0;
  }
};

// For one addition by each thread.
using Counter = CounterOf<1>;

// What a kernel with a counter stores through, so that its first pass writes nothing.
template <class T> struct OutputView {
  static constexpr detail::ArrayFacts kFacts{detail::ArrayFacts::Kind::kOutput, kDTypeOf<T>};

  // In elements.
  constexpr i64 size() const { return handle.size; }

  // Does nothing in the first pass.
  TILEPIPE_DEVICE void store(i64 index, T value, Site site = Site::here()) const {
    if (!handle.muted() && handle.holds(index, -1, site))
      (GlobalPtr<T>{handle.address} + index).store(value, site);
  }
  // In the first pass, it does not see what the kernel has stored.
  TILEPIPE_DEVICE T load(i64 index, Site site = Site::here()) const {
    if (!handle.holds(index, -1, site)) return {};
    // It may be the thread's own store that was left out.
    if (handle.muted()) isa::allow_unwritten_loads();
    return (GlobalPtr<T>{handle.address} + index).load(site);
  }

  detail::AtomicHandle handle;  // For the launch to fill.
};

}  // namespace tilepipe
