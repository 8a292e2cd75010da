// Which kernel a product gets. Not part of the public interface.
#pragma once

#include <string>
#include <vector>

#include <tilepipe/ops/gemm/problem.h>

namespace tilepipe::detail {

// A kernel, and the run-time choices that go with it.
struct GemmPlan {
  GemmConfig config;
  int slices = 1;  // Of K, summed in the workspace.
  bool zigzag = false;

  GemmTiling tiling() const;
  size_t workspace_bytes(const GemmProblem& problem) const;
};

struct GemmEstimate {
  double cycles = 0;
  i64 blocks = 0;
  i64 waves = 0;
  const char* limit = "";
};

struct RankedPlan {
  GemmPlan plan;
  GemmEstimate estimate;
};

// Every plan that can run the problem with its SMs, its workspace and its promises (candidates.cc).
std::vector<GemmPlan> gemm_candidates(const GemmProblem& problem);

// By a model of an H100 (cost.cc).
inline constexpr double kCyclesPerMicrosecond = 1500;
GemmEstimate estimate(const GemmPlan& plan, const GemmProblem& problem);

// Whether `t` has all that `pinned` sets.
bool allows(const GemmTiling& pinned, const GemmTiling& t);

// The candidates that the options allow, the cheapest first. There is at least one.
absl::StatusOr<std::vector<RankedPlan>> rank_plans(const GemmProblem& problem);

// Clauses for an explanation, each after a semicolon.
std::string what_narrows(const GemmProblem& problem);

// What a tuning table calls the problem.
std::string text_of(const GemmProblem& problem);

// "GemmConfig{...}"
std::string spelling_of(const GemmConfig& config);

// The header that has the kernel, and its type there.
const char* gemm_header(const GemmConfig& config);
std::string gemm_kernel_type(const GemmConfig& config, const std::string& custom_type = "");

}  // namespace tilepipe::detail
