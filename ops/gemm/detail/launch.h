// Runs a checked product by a given plan.
#pragma once

#include <absl/container/inlined_vector.h>

#include <tilepipe/ops/gemm/detail/plan.h>

namespace tilepipe::detail {

// One kernel of a call, with its params.
struct BoundLaunch {
  const KernelSpec* kernel = nullptr;
  std::shared_ptr<const void> params;
  size_t bytes = 0;
  i64 blocks = 0;  // For a `persistent` kernel, the most clusters.
  bool persistent = false;
};

// It refers to its `BoundPlan`. Most calls are one launch.
struct BoundCall {
  Scratch cleared;  // Before the launches.
  absl::InlinedVector<BoundLaunch, 1> launches;

  absl::Status launch(const Stream& stream) const;
};

// A plan with all that its calls share, so that a warm one only binds its tensors.
class BoundPlan {
 public:
  BoundPlan(const GemmProblem& problem, const GemmPlan& plan,
            const std::optional<CustomStep>& custom);

  // All that a call launches, the product's own first.
  std::vector<KernelSpec> kernels() const;
  absl::StatusOr<BoundCall> bind_call(const GemmCall& call, const CheckedGemm& checked,
                                      const DeviceContext& device) const;

 private:
  class Binder;

  GemmPlan plan_;
  KernelSpec kernel_;
  std::optional<KernelSpec> repack_a_;
  std::optional<KernelSpec> repack_b_;
  std::optional<KernelSpec> slice_sum_;
  StageAccess inputs_;
  MatrixAccess output_;
};

}  // namespace tilepipe::detail
