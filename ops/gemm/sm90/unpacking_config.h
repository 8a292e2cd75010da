// What a `GemmConfig` does not say of Hopper's products whose weights are unpacked.
#pragma once

#include <tilepipe/ops/gemm/device/config.h>
#include <tilepipe/pipeline/sm90/affine_scheme.h>

namespace tilepipe::detail {

struct UnpackingConfig {
  MicroFormat weights = MicroFormat::kMxFp4;
  bool packed = false;
  // Otherwise the producer's threads copy them.
  bool tma_values = true;
  bool tma_scales = true;
  bool tma_tokens = true;
  // The tokens are of `tokens`, not bf16.
  bool widens_tokens = false;
  MicroFormat tokens = weights;
  // TMA's scales are row-major, not interleaved.
  bool scale_windows = false;
  AffineScheme affine = {};  // For `AffineGemm`, in place of `weights`.

  constexpr bool only_tma() const { return tma_values && tma_scales && tma_tokens; }

  friend constexpr bool operator==(UnpackingConfig, UnpackingConfig) = default;
};

// Two blocks of two warpgroups have 96 registers, too few for the sums of 64 tokens and two
// operands.
constexpr int unpacked_operands(const GemmConfig& c) {
  return c.blocks_per_sm * c.warpgroups() == 4 && c.tile_m >= 64 ? 1 : 2;
}

}  // namespace tilepipe::detail
