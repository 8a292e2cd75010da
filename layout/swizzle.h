// A swizzle XORs one bit field of an offset into another, which spreads a tile's rows over the
// banks of shared memory.
//
//   static_assert(Swizzle::of_bytes(128)(128) == 144);  // Bits 7-9 into bits 4-6
#pragma once

#include <tilepipe/layout/base.h>

namespace tilepipe {

struct Swizzle {
  int bits = 0;   // Width of both fields; 0 is no swizzle.
  int base = 0;   // The lower field starts here.
  int shift = 0;  // Above 0, the upper field changes the lower one; below 0, the reverse.

  // The modes that TMA and wgmma know, on byte addresses: 32, 64 or 128, and 16 for none.
  static constexpr Swizzle of_bytes(int span_bytes) {
    if (span_bytes <= 16) return {};
    return {detail::floor_log2(static_cast<u64>(span_bytes / 16)), 4, 3};
  }
  constexpr int span_bytes() const { return 16 << bits; }
  // The pattern repeats after this many bytes, so a swizzled tile starts at a multiple of it.
  constexpr int period() const {
    return bits == 0 ? 1 : 1 << (bits + base + max_of(shift, -shift));
  }

  // The swizzled offset.
  template <class Offset> constexpr Offset operator()(Offset offset) const {
    const Offset low_field = ((Offset{1} << bits) - 1) << base;
    return offset ^ (shift >= 0 ? offset >> shift & low_field : (offset & low_field) << -shift);
  }

  friend constexpr bool operator==(Swizzle, Swizzle) = default;
};

}  // namespace tilepipe
