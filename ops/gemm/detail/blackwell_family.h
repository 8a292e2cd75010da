// The parts of Blackwell's families that have files of their own.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail {

// All that a family of two microscaled operands has which does not depend on its architecture.
extern const GemmFamily kMicroscaledOperands;

// What every problem has, unless its weights are unpacked or it gates into 8 bits.
inline constexpr GemmTiling kGeneralBlackwellTiling{.schedule = Schedule::kCooperative,
                                                    .tile_m = 128,
                                                    .tile_n = 128,
                                                    .cluster_m = 1,
                                                    .split_k = 1,
                                                    .steal_work = false};

std::vector<GemmPlan> blackwell_candidates(const GemmProblem& problem);

}  // namespace tilepipe::detail
