// The tilings with which raw-PTX kernels were fastest on an H100, in a sweep over 48 shapes, and
// how the planner stands to them.
#pragma once

#include <string>
#include <vector>

#include <tilepipe/ops/gemm/planning.h>

namespace tilepipe::timing {

inline constexpr int kH100Sms = 132;

struct WinnerStanding {
  std::string product;  // "fp8 16x4096x7168"
  bool timed = false;   // It is among the candidates that `tune_gemm` times.
  bool chosen = false;  // The untuned choice has its tile, its cluster and its split of K.
};

absl::StatusOr<std::vector<WinnerStanding>> standing_of_winners();

}  // namespace tilepipe::timing
