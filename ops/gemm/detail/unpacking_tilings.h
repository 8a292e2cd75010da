// What the families share whose MMA role unpacks the weights in registers.
#pragma once

#include <tilepipe/ops/detail/spelling.h>
#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail::unpacking {

// Refuses what the swapped kernel lacks.
absl::Status check_swapped(const GemmCall& call);
// Ends a family's `describe`, once `problem.unpacking` is set. `type` is what the MMAs take.
void describe_swapped(DType type, GemmProblem& problem);

std::vector<GemmPlan> candidates(const GemmProblem& problem);

// Which operands the threads load: for a kernel's type, and for an explanation.
void add_ways(const UnpackingConfig& config, Members& members);
std::string slow_ways(const UnpackingConfig& config);

}  // namespace tilepipe::detail::unpacking
