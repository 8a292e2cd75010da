// The plan that a problem runs by: the tuning table's, or else the heuristic's. Not part of the
// public interface.
#pragma once

#include <memory>

#include <tilepipe/ops/gemm/launch.h>
#include <tilepipe/runtime/tuning/autotuner.h>

namespace tilepipe::detail {

// Tuning tries only this many of the ranked plans.
inline constexpr size_t kTunedPlans = 12;

// A problem's plans, and their tuner, whose configs are the first of them in the same order.
struct Selection {
  static absl::StatusOr<Selection> of(const GemmProblem& problem);

  std::vector<RankedPlan> ranked;
  std::string problem_text;
  Autotuner tuner;
};

// Once warm, this takes one lock and allocates nothing.
absl::StatusOr<std::shared_ptr<const BoundPlan>> plan_for(const GemmProblem& problem,
                                                          const std::optional<CustomStep>& custom,
                                                          const DeviceContext& device);

}  // namespace tilepipe::detail
