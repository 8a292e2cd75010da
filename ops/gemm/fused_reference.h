// The float64 reference of a product in any formats, with experts, a bias, an activation and a
// gate.
//
//   const HostProduct product{.a = x, .b = weights, .activation = Activation::kGelu};
//   TILEPIPE_ASSIGN_OR_RETURN(GemmCheck check, check_gemm(product, d));
//   if (!check.passed()) ...
#pragma once

#include <optional>
#include <vector>

#include <tilepipe/ops/formats/operand.h>
#include <tilepipe/ops/gemm/options.h>
#include <tilepipe/ops/gemm/reference.h>

namespace tilepipe {

// The members mean what those of `GemmEpilogue` and of contiguous `Groups` do.
struct HostProduct {
  HostOperand a;                                // [M, K]
  HostOperand b;                                // [N, K], or with counts [E, N, K]
  std::optional<HostOperand> bias = {};         // Plain: [N], or [E, N].
  std::optional<std::vector<i64>> counts = {};  // The rows of A for each expert of B.
  Activation activation = Activation::kNone;
  Gate gate = Gate::kNone;
  float gate_limit = GemmEpilogue{}.gate_limit;
  bool limit_gate = false;

  Extents output_shape() const { return {a.rows(), b.rows() / (gate == Gate::kNone ? 1 : 2)}; }
};

// Checks every `row_step`-th row of each expert, and `expected` has just those rows. Rows that no
// expert has are left out. docs/ops.md gives the bound.
absl::StatusOr<GemmCheck> check_gemm(const HostProduct& product, const HostTensor& d,
                                     i64 row_step = 1, const ProgressFunction& progress = nullptr);

// `check_gemm` takes the operands as they were multiplied, and so agrees with a result that their
// conversion made infinite. This gives kAborted if a finite row that is in use did not stay finite.
absl::Status check_conversion(const HostProduct& given, const HostProduct& multiplied);

}  // namespace tilepipe
