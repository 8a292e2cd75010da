// The parts of Blackwell's families that have files of their own.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail {

// All that a family of two microscaled operands has which does not depend on its architecture.
extern const GemmFamily kMicroscaledOperands;

std::vector<GemmPlan> blackwell_candidates(const GemmProblem& problem);

}  // namespace tilepipe::detail
