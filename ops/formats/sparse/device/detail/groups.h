// One group of a 2:4 matrix as the bits of an integer, and the error word of the kernels that work
// on groups.
#pragma once

#include <tilepipe/pipeline/sm90/metadata.h>
#include <tilepipe/runtime/isa/atomic.h>

namespace tilepipe::detail {

// How an element's bits give its magnitude.
enum class NumberKind : u8 { kFloat, kSigned, kUnsigned };

template <int Bytes> struct SparseGroup {
  using Element = Select<Bytes == 1, u8, Select<Bytes == 2, u16, u32>>;
  using Dense = Select<Bytes == 1, u32, u64>;
  using Kept = Select<Bytes == 1, u16, u32>;
  static constexpr int kSize = sparse_group(Bytes);
  static constexpr int kBits = 8 * Bytes;
  static constexpr int kQuarterBits = 2 * sizeof(Dense);
  static constexpr Dense kQuarter = (Dense{1} << kQuarterBits) - 1;
  static constexpr Dense kElement = (Dense{1} << kBits) - 1;
  static constexpr Dense kSigns = ~Dense{0} / kElement << (kBits - 1);

  // Bit i says whether element i is nonzero. In integers, so no compile option flushes a subnormal.
  static constexpr u32 occupancy(Dense dense, NumberKind kind) {
    const Dense counted_signs = kind == NumberKind::kFloat ? 0 : kSigns;
    // Any bit below a sign carries into it.
    const Dense flags = (((dense & ~kSigns) + ~kSigns) & kSigns) | (dense & counted_signs);
    // One product moves all the flags to the top.
    constexpr Dense kGather = [] {
      Dense shifts = 0;
      for (int i = 0; i < kSize; ++i) shifts |= Dense{1} << (i * (kBits - 1));
      return shifts;
    }();
    return static_cast<u32>(flags * kGather >> (kSize * kBits - kSize));
  }

  static constexpr u32 code_of(Dense dense, NumberKind kind) {
    constexpr u64 kByOccupancy = kSize == 4 ? 0x000e0dce098e498e : 0x0e4e;
    return static_cast<u32>(kByOccupancy >> (4 * occupancy(dense, kind))) & 0xf;
  }

  static constexpr Kept gather(Dense dense, u32 code) {
    const auto first = static_cast<u32>(dense >> ((code & 3) * kQuarterBits) & kQuarter);
    const auto second = static_cast<u32>(dense >> ((code >> 2) * kQuarterBits));
    return static_cast<Kept>(first | second << kQuarterBits);
  }

  static constexpr Dense scatter(Dense kept, u32 code) {
    return (kept & kQuarter) << ((code & 3) * kQuarterBits) |
           kept >> kQuarterBits << ((code >> 2) * kQuarterBits);
  }

  // With the smaller half zeroed. Floats order as their bits do, so NaN is the largest.
  static constexpr Dense pruned(Dense dense, NumberKind kind) {
    constexpr u32 kSign = 1U << (kBits - 1);
    u32 magnitudes[kSize] = {};
    TILEPIPE_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const auto bits = static_cast<u32>(dense >> (i * kBits) & kElement);
      magnitudes[i] = kind == NumberKind::kFloat                     ? bits & ~kSign
                      : kind == NumberKind::kSigned && bits >= kSign ? 2 * kSign - bits
                                                                     : bits;
    }
    TILEPIPE_UNROLL
    for (int i = 0; i < kSize; ++i) {
      int ahead = 0;
      TILEPIPE_UNROLL
      for (int j = 0; j < kSize; ++j)
        ahead += j < i ? magnitudes[j] >= magnitudes[i] : magnitudes[j] > magnitudes[i];
      if (ahead >= kSize / 2 && magnitudes[i] != 0) dense &= ~(kElement << (i * kBits));
    }
    return dense;
  }
};

// What is wrong with a group. As words, faults order by row and then by group.
struct SparseFault {
  static constexpr u64 kNone = ~u64{0};

  i64 row;
  i64 group;
  int group_size;
  bool illegal_code;  // Or else too many nonzeros.

  constexpr u64 word() const {
    return static_cast<u64>(row << 32 | group << 2) | (group_size == 2 ? 2 : 0) |
           (illegal_code ? 1 : 0);
  }
  static constexpr SparseFault of(u64 word) {
    return {static_cast<i64>(word >> 32), static_cast<u32>(word) >> 2, (word & 2) != 0 ? 2 : 4,
            (word & 1) != 0};
  }
};

// Reports the first code that is not legal among `count`, the first of which is of group `first`.
template <int Bytes>
TILEPIPE_DEVICE void report_codes(GlobalPtr<u64> error_word, u32 codes, int count, Coord first,
                                  bool from_metadata) {
  TILEPIPE_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    if (is_legal_code(codes >> (4 * i) & 0xf, Bytes)) continue;
    const SparseFault fault{first.row, first.col + i, sparse_group(Bytes), from_metadata};
    isa::red<Combine::kMin>(error_word, fault.word());
    return;
  }
}

}  // namespace tilepipe::detail
