// Runs a checked product by a given plan.
#pragma once

#include <tilepipe/ops/gemm/detail/plan.h>

namespace tilepipe::detail {

// A plan with all that its launches share, so that a warm one only binds its tensors.
class BoundPlan {
 public:
  BoundPlan(const GemmProblem& problem, const GemmPlan& plan,
            const std::optional<CustomStep>& custom);

  const KernelSpec& kernel() const { return kernel_; }
  absl::StatusOr<BoundParams> bind_call(const GemmCall& call, const CheckedGemm& checked,
                                        const DeviceContext& device) const;
  absl::Status launch(const GemmCall& call, const BoundParams& params, const Stream& stream) const;

 private:
  GemmPlan plan_;
  KernelSpec kernel_;
  StageAccess inputs_;
  MatrixAccess output_;
};

}  // namespace tilepipe::detail
