// A call of `gemm`, checked, and what it leaves to choose. Not part of the public interface.
#pragma once

#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/gemm/groups.h>

namespace tilepipe::detail {

constexpr bool is_fp8(DType type) { return type == DType::kE4m3 || type == DType::kE5m2; }
constexpr DType as_multiplied(DType type) { return type == DType::kF32 ? DType::kTf32 : type; }

struct GemmCall {
  const GemmOperand& a;
  const GemmOperand& b;
  const GemmOperand& d;
  const Groups* groups;  // May be null.
  const GemmOptions& options;
};

// All that the choice of a kernel depends on.
struct GemmProblem {
  GemmConfig given;  // Up to `epilogue`.
  i64 m = 0;
  i64 n = 0;
  i64 k = 0;
  i64 groups = 1;
  i64 expected_count = 0;
  int sms = 0;
  bool limited = false;           // To fewer SMs than the device has.
  bool constant_weights = false;  // Never with groups: the kernel before may be writing the counts.
  bool one_order = false;
  bool deterministic = false;
  size_t workspace_bytes = 0;
  GemmTiling pinned;

  friend bool operator==(const GemmProblem&, const GemmProblem&) = default;
  template <class H> friend H AbslHashValue(H state, const GemmProblem& p) {
    return H::combine(std::move(state), p.m, p.n, p.k, p.groups, p.given.input, p.given.output);
  }
};

struct CheckedGemm {
  GemmProblem problem;
  GroupedShape shape;
  EpilogueParams epilogue;
};

// Matrices, or batches, of two types that the tensor cores multiply together.
absl::Status check_plain_inputs(Argument a, Argument b);

absl::StatusOr<CheckedGemm> check_call(const GemmCall& call, int device_sms);

// An operand as its kernel binds it: as it is stored, and repeated over a batch.
TensorRef as_bound(TensorRef operand, bool transposed, const GroupedShape& shape);

}  // namespace tilepipe::detail
