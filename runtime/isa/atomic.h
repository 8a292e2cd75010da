// Atomics, and the flags and counters by which blocks order their work. In global memory they have
// the GPU's scope, and in shared memory the block's.
//
//   isa::red<Combine::kAdd>(sums + bin, 1.5F);
//   u64 before = isa::atom<Combine::kMin>(first_error, position);
//
// A float sum depends on the order in which threads arrive; ops/scatter has sums that do not.
#pragma once

#include <tilepipe/runtime/isa/combine.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe::isa {

// Reads a flag. What came before the `st_release` that wrote this value is then visible.
TILEPIPE_DEVICE u32 ld_acquire(GlobalPtr<const u32> flag, Site site = Site::here()) {
#if TILEPIPE_GPU
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag.address) : "memory");
  return value;
#else
  return detail::simulator().atomic(detail::AtomicOp::kLoadAcquire, flag.address, 0, site);
#endif
}

// Writes a flag, after all that this thread has written or seen.
TILEPIPE_DEVICE void st_release(GlobalPtr<u32> flag, u32 value, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag.address), "r"(value) : "memory");
#else
  detail::simulator().atomic(detail::AtomicOp::kStoreRelease, flag.address, value, site);
#endif
}

// Returns the value before. It orders no other access.
TILEPIPE_DEVICE u32 atom_add_relaxed(GlobalPtr<u32> counter, u32 value, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %0;"
               : "+r"(value)
               : "l"(counter.address)
               : "memory");
  return value;
#else
  return detail::simulator().atomic(detail::AtomicOp::kAddRelaxed, counter.address, value, site);
#endif
}

// Adds, releases and acquires in one. Returns the value before.
TILEPIPE_DEVICE u32 atom_add_acq_rel(GlobalPtr<u32> counter, u32 value, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;"
               : "+r"(value)
               : "l"(counter.address)
               : "memory");
  return value;
#else
  return detail::simulator().atomic(detail::AtomicOp::kAddAcquireRelease, counter.address, value,
                                    site);
#endif
}

namespace detail {

template <class T, Reach Where> TILEPIPE_DEVICE void require_atomic_target() {
  static_assert(Where != Reach::kCluster, "Atomics take a GlobalPtr or a SharedPtr.");
  static_assert(!tilepipe::detail::kConst<T>, "An atomic needs memory that is not read-only.");
}

template <Combine Op, class T>
inline constexpr bool kHasAtomic = Op == Combine::kAdd || !is_float(kDTypeOf<T>);

#if TILEPIPE_GPU
constexpr Text atom_in(Reach where) {
  return Text{} +
         (where == Reach::kGlobal ? "atom.relaxed.gpu.global." : "atom.relaxed.cta.shared.");
}

template <class T> constexpr Text untyped_atom_name(Reach where, const char* op) {
  return atom_in(where) + op + ".b" + static_cast<int>(8 * sizeof(T));
}

template <Combine Op, class T> constexpr Text atom_name(Reach where) {
  const char* const ops[] = {"add.", "min.", "max.", "and.", "or.", "xor."};
  constexpr DType kType = kDTypeOf<T>;
  const bool is_signed = Op != Combine::kAdd && (kType == DType::kI32 || kType == DType::kI64);
  const char* kind = kType == DType::kBf16  ? "noftz.bf"
                     : kType == DType::kF16 ? "noftz.f"
                     : is_float(kType)      ? "f"
                     : Op > Combine::kMax   ? "b"
                     : is_signed            ? "s"
                                            : "u";
  return atom_in(where) + ops[static_cast<int>(Op)] + kind + static_cast<int>(8 * sizeof(T));
}

// "r" and "l" registers are untyped, so they serve floats too. A shared address may have 64 bits.
template <class Name, class T> TILEPIPE_DEVICE T atom_named(u64 address, T value) {
  auto bits = bit_cast<BitsOf<T>>(value);
  if constexpr (sizeof(T) == 2) {
    asm volatile("%2 %0, [%1], %0;" : "+h"(bits) : "l"(address), "C"(Name::kChars) : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("%2 %0, [%1], %0;" : "+r"(bits) : "l"(address), "C"(Name::kChars) : "memory");
  } else {
    asm volatile("%2 %0, [%1], %0;" : "+l"(bits) : "l"(address), "C"(Name::kChars) : "memory");
  }
  return bit_cast<T>(bits);
}
#else
template <class T> T from_word(u64 word) { return bit_cast<T>(static_cast<BitsOf<T>>(word)); }

template <class T, Reach Where>
T simulate_atomic(Pointer<T, Where> at, AtomicUpdate update, u64 operand, Site site) {
  return from_word<T>(
      simulator().atomic_update(memory_operand<Where>(at, sizeof(T)), update, operand, site));
}

template <Combine Op, class T, Reach Where> u64 atomic_result(u64 old, u64 operand) {
  // The card's f32 addition in global memory flushes subnormal inputs and results.
  const auto flush = [](u64 bits) {
    constexpr bool kFlushes =
        Where == Reach::kGlobal && Op == Combine::kAdd && kDTypeOf<T> == DType::kF32;
    return kFlushes && (bits & 0x7f800000U) == 0 ? bits & 0x80000000U : bits;
  };
  return flush(
      bit_cast<BitsOf<T>>(combine<Op>(from_word<T>(flush(old)), from_word<T>(flush(operand)))));
}
#endif

}  // namespace detail

// The atomics below take a `GlobalPtr` or a `SharedPtr`. They order no other access, and each
// `atom` returns the value before.

// Stores `desired` if the bits there are those of `expected`. 16, 32 or 64 bits.
template <class T, detail::Reach Where = detail::Reach::kGlobal>
TILEPIPE_DEVICE T atom_cas(detail::Pointer<T, Where> at, detail::Operand<T> expected,
                           detail::Operand<T> desired, Site site = Site::here()) {
  detail::require_atomic_target<T, Where>();
  using Bits = detail::BitsOf<T>;
  Vector<Bits, 2> pair{{bit_cast<Bits>(expected), bit_cast<Bits>(desired)}};
#if TILEPIPE_GPU
  using Name = detail::Spelled<detail::untyped_atom_name<T>(Where, "cas")>;
#define TILEPIPE_CAS(REGISTER)                                              \
  asm volatile("%3 %0, [%1], %0, %2;"                                       \
               : "+" REGISTER(pair[0])                                      \
               : "l"(u64{at.address}), REGISTER(pair[1]), "C"(Name::kChars) \
               : "memory")
  if constexpr (sizeof(T) == 2) {
    TILEPIPE_CAS("h");
  } else if constexpr (sizeof(T) == 4) {
    TILEPIPE_CAS("r");
  } else {
    TILEPIPE_CAS("l");
  }
#undef TILEPIPE_CAS
  return bit_cast<T>(pair[0]);
#else
  const auto update = [](u64 old, u64 operand) -> u64 {
    const auto& values = *bit_cast<const Vector<Bits, 2>*>(operand);
    return old == values[0] ? values[1] : old;
  };
  return detail::simulate_atomic(at, update, bit_cast<u64>(&pair), site);
#endif
}

// Stores `value`. 32 or 64 bits.
template <class T, detail::Reach Where = detail::Reach::kGlobal>
TILEPIPE_DEVICE T atom_exch(detail::Pointer<T, Where> at, detail::Operand<T> value,
                            Site site = Site::here()) {
  detail::require_atomic_target<T, Where>();
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "An exchange moves 32 or 64 bits.");
#if TILEPIPE_GPU
  return detail::atom_named<detail::Spelled<detail::untyped_atom_name<T>(Where, "exch")>>(
      at.address, value);
#else
  return detail::simulate_atomic(
      at, [](u64, u64 operand) { return operand; }, bit_cast<detail::BitsOf<T>>(value), site);
#endif
}

// For the types of `combine`. An f32 addition flushes subnormals to zero in global memory, and
// keeps them in shared memory.
template <Combine Op, class T, detail::Reach Where = detail::Reach::kGlobal>
TILEPIPE_DEVICE T atom(detail::Pointer<T, Where> at, detail::Operand<T> value,
                       Site site = Site::here()) {
  detail::require_atomic_target<T, Where>();
  using Bits = detail::BitsOf<T>;
#if TILEPIPE_GPU
  if constexpr (detail::kHasAtomic<Op, T>) {
    return detail::atom_named<detail::Spelled<detail::atom_name<Op, T>(Where)>>(at.address, value);
  } else {
    // No instruction takes the minimum or maximum of one float. The first value is only a guess.
    for (T guess = value;;) {
      const T seen = atom_cas(at, guess, combine<Op>(guess, value));
      const auto bits = bit_cast<Bits>(seen);
      if (bits == bit_cast<Bits>(guess) || bits == bit_cast<Bits>(combine<Op>(seen, value)))
        return seen;
      guess = seen;
    }
  }
#else
  return detail::simulate_atomic(at, detail::atomic_result<Op, T, Where>, bit_cast<Bits>(value),
                                 site);
#endif
}

// The same without the result, for which ptxas emits an instruction that does not wait.
template <Combine Op, class T, detail::Reach Where = detail::Reach::kGlobal>
TILEPIPE_DEVICE void red(detail::Pointer<T, Where> at, detail::Operand<T> value,
                         Site site = Site::here()) {
  atom<Op>(at, value, site);
}

}  // namespace tilepipe::isa
