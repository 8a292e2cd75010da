// The order in which `PreparedWeights` keeps 4-bit weights for Hopper, so that a thread gets its
// part of an MMA's operand from one load and a few masks.
//
// A block is 64 rows by 64 columns. It starts with four words for each of 128 threads, word j
// being the thread's four pairs for the j-th 16 columns. Then come the scales of each four threads.
// A band is the blocks of 64 rows, one after another along K.
#pragma once

#include <tilepipe/layout/microscaled.h>

namespace tilepipe::detail {

// The sign, exponent and mantissa of two e2m1 codes at the bottom of the same fields of two bf16,
// which makes them their values times 2^-126.
inline constexpr u32 kFp4InBf16 = 0x81c081c0;

// NVFP4's codes need a factor of 2^126, and its scales fit a bf16 with at most 2^119 of that. The
// accumulator gets the rest.
inline constexpr float kNvFp4Shortfall = 0x1p7F;

// Whether the scales are ue4m3, as NVFP4's are, and not powers of two.
constexpr bool has_mantissa_scales(MicroFormat format) {
  return scale_type_of(format) == DType::kUe4m3;
}

struct Packing {
  static constexpr int kRows = 64;
  static constexpr int kCols = 64;
  static constexpr int kValueBytes = kRows * kCols / 2;
  static constexpr int kLineBytes = 256;  // The widest box that TMA moves.

  MicroFormat format;

  // Each word holds two pairs of scales: the upper row's and the lower row's, for two blocks.
  constexpr int scale_words() const { return kCols / block_of(format) / 2; }
  constexpr int bytes() const { return kValueBytes + kRows * kCols / block_of(format); }

  // Pair `index` of a word, as `kFp4InBf16`. Three shifts of that mask take 12 of each 16 bits, and
  // one product gathers the other four.
  static constexpr u32 pair(u32 word, int index) {
    return (index < 3 ? word << 3 * index : (word >> 8 & 0x006c006c) * 0x421) & kFp4InBf16;
  }

  // A scale is the 8 bits in which it can differ from others as a bf16: the exponent for MX, and
  // for NVFP4 five bits of that and three of the mantissa.
  constexpr int scale_shift() const { return has_mantissa_scales(format) ? 4 : 7; }
  constexpr u32 scale_pair(u32 word, int index) const {
    const u32 turned = index == 0 ? word : word << 8 | word >> 24;
    return (turned & 0x00ff00ffU << scale_shift()) | (has_mantissa_scales(format) ? 0x70007000 : 0);
  }
};

}  // namespace tilepipe::detail
