// What a `GemmConfig` does not say of Hopper's product with microscaled weights.
#pragma once

#include <tilepipe/layout/microscaled.h>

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

  constexpr bool only_tma() const { return tma_values && tma_scales && tma_tokens; }

  friend constexpr bool operator==(UnpackingConfig, UnpackingConfig) = default;
};

}  // namespace tilepipe::detail
