// The plan that a problem runs by: the tuning table's, or else the one that ranks first.
#pragma once

#include <tilepipe/ops/gemm/detail/launch.h>

namespace tilepipe::detail {

// Tuning tries only this many of the ranked kernels, each with all its settings.
inline constexpr int kTunedKernels = 12;
inline bool is_tuned(const RankedPlan& plan) { return plan.kernel_rank < kTunedKernels; }

// A problem's plans, and their tuner, whose configs are the first of them in the same order.
struct TunablePlans {
  static absl::StatusOr<TunablePlans> of(const GemmProblem& problem);

  std::vector<RankedPlan> ranked;
  std::string problem_text;
  Autotuner tuner;
};

// Thread-safe. Once warm, it takes one lock.
absl::StatusOr<std::shared_ptr<const BoundPlan>> plan_for(const GemmProblem& problem,
                                                          const std::optional<CustomStep>& custom,
                                                          const DeviceContext& device);

}  // namespace tilepipe::detail
