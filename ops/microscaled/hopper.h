// Hopper's product with microscaled weights: its choice of kernel, and its launch. Not part of the
// public interface.
#pragma once

#include <tilepipe/ops/gemm/groups.h>
#include <tilepipe/ops/microscaled/hopper_config.h>
#include <tilepipe/ops/microscaled/prepared.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe::detail {

// Checked arguments. One pointer of each operand's two is set.
struct UnpackingCall {
  const TensorRef* plain_tokens = nullptr;
  const MicroRef* micro_tokens = nullptr;
  const MicroRef* stored = nullptr;
  const PackedTensor* packed = nullptr;
  MicroFormat format = MicroFormat::kMxFp4;  // Of the weights.
  bool constant_weights = false;
  GroupedShape shape = {};
  Fusion fusion = {};  // With the tensor scales.
};

absl::Status microscaled_gemm_sm90(const UnpackingCall& call, const TensorRef& d,
                                   const Groups* groups, const Stream& stream,
                                   const GemmOptions& options);
absl::StatusOr<std::string> explain_sm90(const UnpackingCall& call, const TensorRef& d,
                                         const DeviceContext& device, const GemmOptions& options);

struct UnpackingPlan {
  GemmConfig gemm;
  UnpackingConfig unpacking;

  friend bool operator==(const UnpackingPlan&, const UnpackingPlan&) = default;
};

// Every tiling for these types, ways of access, grouping and epilogue.
std::vector<UnpackingPlan> unpacking_candidates(const UnpackingPlan& given);
// The one that a model of an H100 finds fastest, of those that the options allow.
absl::StatusOr<UnpackingPlan> choose_unpacking(const UnpackingPlan& given,
                                               const GroupedShape& shape, int sms,
                                               const GemmOptions& options);
KernelSpec unpacking_kernel(const UnpackingPlan& plan,
                            const std::optional<CustomStep>& custom = std::nullopt);

}  // namespace tilepipe::detail
