// The parts of `kDenseFamily` that have files of their own.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail {

std::vector<GemmPlan> dense_candidates(const GemmProblem& problem);
GemmEstimate dense_estimate(const GemmProblem& problem, const GemmPlan& plan);

}  // namespace tilepipe::detail
