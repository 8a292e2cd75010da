// Ranks the plans of a problem, and names each for a compiler, a tuning table and a reader.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail {

struct RankedPlan {
  GemmPlan plan;
  GemmEstimate estimate;
  int kernel_rank = 0;  // Plans that differ only in their settings have the same.
};

// The candidates that the SMs, the workspace and the options allow, the cheapest first. There is at
// least one.
absl::StatusOr<std::vector<RankedPlan>> rank_plans(const GemmProblem& problem);

// Clauses for an explanation, each after a semicolon.
std::string what_narrows(const GemmProblem& problem, const GemmPlan& plan);

// What a tuning table calls the problem.
std::string text_of(const GemmProblem& problem);

KernelSpec kernel_of(const GemmProblem& problem, const GemmConfig& config,
                     const std::optional<CustomStep>& custom = {});

}  // namespace tilepipe::detail
