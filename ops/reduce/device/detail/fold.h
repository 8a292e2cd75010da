// Sums in a fixed order, for the kernels that reduce.
#pragma once

#include <tilepipe/runtime/isa/combine.h>

namespace tilepipe::detail {

// What a sum of T is kept in.
template <class T> using Widened = Select<sizeof(T) == 2, float, T>;

// Between a type and its sum's.
template <class To, class From> TILEPIPE_DEVICE To converted(From value) {
  if constexpr (kSame<To, From>) {
    return value;
  } else {
    return isa::cvt<To>(value);
  }
}

// The value that changes no other. For floats that is -0 in a sum, and NaN in an extreme.
template <Combine Op, class T> constexpr T neutral() {
  static_assert(is_float(kDTypeOf<T>) || Op == Combine::kAdd);
  using Bits = isa::detail::BitsOf<T>;
  return Op == Combine::kAdd ? isa::negate(T{}) : bit_cast<T>(static_cast<Bits>(~u64{0}));
}

// `sum` and then load(0) to load(count - 1), from left to right. The loads go out in batches, so
// that a thread waits for memory once for each.
template <Combine Op, class Sum, class Load>
TILEPIPE_DEVICE Sum fold(Sum sum, i64 count, Load load) {
  constexpr int kBatch = 8;
  i64 next = 0;
  TILEPIPE_NO_UNROLL
  for (; next + kBatch <= count; next += kBatch) {
    decltype(load(next)) batch[kBatch];
    TILEPIPE_UNROLL
    for (int i = 0; i < kBatch; ++i) batch[i] = load(next + i);
    TILEPIPE_UNROLL
    // NOLINTNEXTLINE(modernize-loop-convert): unrolled loops use indices.
    for (int i = 0; i < kBatch; ++i) sum = isa::combine<Op>(sum, converted<Sum>(batch[i]));
  }
  TILEPIPE_NO_UNROLL
  for (; next < count; ++next) sum = isa::combine<Op>(sum, converted<Sum>(load(next)));
  return sum;
}

}  // namespace tilepipe::detail
