// The parts of `kDenseFamily` that have files of their own.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail::dense {

std::vector<GemmPlan> candidates(const GemmProblem& problem);

}  // namespace tilepipe::detail::dense
