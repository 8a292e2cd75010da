// The knobs of the SM100 and SM120 GEMM kernels. One value names a kernel, and tells the host how
// to bind its matrices. Not part of the public interface.
#pragma once

#include <tilepipe/layout/microscaled.h>

namespace tilepipe::detail {

struct BlackwellConfig {
  // bf16 or f16; with scales, e4m3 or e2m1. fp4 travels two to a byte, as u8.
  DType a = DType::kBf16;
  DType b = DType::kBf16;
  int scale_block = 0;  // Elements to a scale: 16 (ue4m3), 32 (ue8m0), or 0 for a dense product.
  DType output = DType::kBf16;
  int tile_m = 128;
  int tile_n = 128;
  int tile_k = 64;  // In elements.
  int stages = 3;
  int output_rows = 16;  // Of one TMA store, which is 128 bytes wide.
  // What TMA cannot address goes through the threads' own loads and stores.
  bool tma_operands = true;
  bool tma_scales = true;
  bool tma_output = true;
  bool spread_fp4 = false;  // In shared memory it takes a byte to an element, with the gaps.

  constexpr bool block_scaled() const { return scale_block != 0; }
  constexpr DType scale_type() const { return scale_block == 16 ? DType::kUe4m3 : DType::kUe8m0; }
  constexpr bool only_tma_loads() const { return tma_operands && (tma_scales || !block_scaled()); }

  constexpr bool spreads(DType type) const { return type == DType::kE2m1 && spread_fp4; }
  // A tile's width in stored values.
  constexpr int columns(DType type) const {
    return type == DType::kE2m1 && !spread_fp4 ? tile_k / 2 : tile_k;
  }
  // A dense product has none, but its layouts must still be layouts.
  constexpr int scales_per_row() const {
    return block_scaled() ? tile_k / scale_block : kScaleAtomCols;
  }

  constexpr Layout a_layout() const { return operand_layout(a, tile_m); }
  constexpr Layout b_layout() const { return operand_layout(b, tile_n); }
  constexpr Layout sfa_layout() const { return scale_factor_layout(tile_m, scales_per_row()); }
  constexpr Layout sfb_layout() const { return scale_factor_layout(tile_n, scales_per_row()); }
  constexpr Layout output_layout() const {
    return k_major(size_of(output), output_rows, 128 / size_of(output), 128);
  }

  // With its two barriers.
  constexpr int stage_bytes() const {
    return tile_m * columns(a) * size_of(a) + tile_n * columns(b) * size_of(b) +
           (block_scaled() ? (tile_m + tile_n) * scales_per_row() : 0) + 16;
  }

  friend constexpr bool operator==(const BlackwellConfig&, const BlackwellConfig&) = default;

 private:
  constexpr Layout operand_layout(DType type, int rows) const {
    return k_major(size_of(type), rows, columns(type), min_of(columns(type) * size_of(type), 128));
  }
};

}  // namespace tilepipe::detail
