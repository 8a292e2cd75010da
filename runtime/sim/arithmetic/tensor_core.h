// The arithmetic of the tensor cores: Hopper's bit for bit, and Blackwell's by published models.
//
// Each result is one fused sum of C and all its products: the terms are aligned to the largest
// exponent, cut toward zero after 25 fraction bits (13 for fp8 wgmma), added exactly, and rounded
// once, toward zero for f32 and to nearest for f16. Blackwell keeps 25 bits for fp8 too, and a
// ue8m0 scale adds to its products' exponents. Its packed fp4 kinds sum each 16 products exactly,
// and fuse those sums with 35 bits.
#pragma once

#include <array>
#include <span>
#include <vector>

#include <tilepipe/runtime/isa/operands.h>

namespace tilepipe::sim {

// The products of packed fp4 that are summed exactly, and twice the value of each code.
inline constexpr int kFp4Run = 16;
inline constexpr std::array<short, 16> kFp4Halves{0, 1,  2,  3,  4,  6,  8,  12,
                                                  0, -1, -2, -3, -4, -6, -8, -12};

// One instruction's operands, out of their fragments and swizzles.
struct MmaMatrices {
  isa::MmaOp op;
  int m = 64;  // 64 is wgmma, and 16 is mma.sync. At most 128.
  bool accumulate = true;
  std::vector<u8> a;              // [m][stored K]
  std::vector<u8> b;              // [n][K]
  std::vector<u8> b_index;        // Sparse only, [m][stored K]: the k of B that each element meets.
  std::vector<u8> a_scales = {};  // [m][op.scales()]
  std::vector<u8> b_scales = {};  // [n][op.scales()]
  bool blackwell = false;         // fp8 is summed as the wider types are.

  int stored_k() const { return op.sparse ? op.k / 2 : op.k; }
  u32 a_bits(int row, int index) const { return element(a, row * stored_k() + index); }
  u32 b_bits(int col, int k) const { return element(b, col * op.k + k); }
  // Of the block that holds element `k`; 1 without block scales.
  FloatParts a_scale(int row, int k) const { return scale(a_scales, row, k); }
  FloatParts b_scale(int col, int k) const { return scale(b_scales, col, k); }

 private:
  FloatParts scale(const std::vector<u8>& scales, int row, int k) const;
  u32 element(const std::vector<u8>& bytes, int index) const {
    const auto width = static_cast<size_t>(size_of(op.a));
    const u8* at = &bytes[static_cast<size_t>(index) * width];
    if (width == 1) return at[0];
    const u32 low = at[0] | u32{at[1]} << 8;
    return width == 2 ? low : low | u32{at[2]} << 16 | u32{at[3]} << 24;
  }
};

// `d` is [m][n], with one element in each word.
void multiply(const MmaMatrices& in, std::span<u32> d);

// One element by the definition, in integers. `multiply` uses it wherever its vector code cannot.
u32 multiply_element(const MmaMatrices& in, int row, int col, u32 c);

}  // namespace tilepipe::sim
