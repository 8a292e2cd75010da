// Runs a checked product by a given plan. Not part of the public interface.
#pragma once

#include <tilepipe/ops/gemm/choice.h>
#include <tilepipe/ops/gemm/device/operands.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe::detail {

// How the epilogue that `GemmParts` picks for this config reaches D.
MatrixAccess output_access(const GemmConfig& c);

// A plan with all that its launches share, so that a warm one only binds its tensors.
class BoundPlan {
 public:
  BoundPlan(const GemmPlan& chosen, const std::optional<CustomStep>& custom);

  absl::StatusOr<GemmParams<>> bind_call(const GemmCall& call, const CheckedGemm& checked,
                                         const DeviceContext& device) const;
  absl::Status launch(const GemmCall& call, const GemmParams<>& p, const Stream& stream) const;

  GemmPlan plan;
  KernelSpec kernel;

 private:
  MatrixAccess a_;
  MatrixAccess b_;
  MatrixAccess d_;
  MatrixAccess sfa_;
  MatrixAccess sfb_;
};

}  // namespace tilepipe::detail
