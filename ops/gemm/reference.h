// The product in float64 on the host, and the bound that a kernel's result is held to.
//
//   TILEPIPE_ASSIGN_OR_RETURN(GemmCheck check, check_gemm(a, b, d, DType::kBf16));
//   if (!check.passed()) ...
#pragma once

#include <functional>

#include <tilepipe/runtime/device/tensor.h>

namespace tilepipe {

// Told the share of the work that is done.
using ProgressFunction = std::function<void(double)>;

// A * B^T of two matrices of any types, as f64.
absl::StatusOr<HostTensor> reference_gemm(const HostTensor& a, const HostTensor& b,
                                          const ProgressFunction& progress = nullptr);

// |got - expected| / |expected| in the Frobenius norm. Elements that are finite in neither are
// left out; one that is finite in only one makes the error infinite, as does a different shape.
double relative_error(const HostTensor& got, const HostTensor& expected);

// The error and its bound are relative to the norm of `expected`, or absolute where that is 0.
struct GemmCheck {
  HostTensor expected;
  double error = 0;
  double bound = 0;

  bool passed() const { return error <= bound; }
};

// `a` and `b` hold the values as they were multiplied, so FP8 operands are dequantised first, and
// `input` is the type that the tensor cores saw. docs/ops.md gives the bound.
absl::StatusOr<GemmCheck> check_gemm(const HostTensor& a, const HostTensor& b, const HostTensor& d,
                                     DType input, const ProgressFunction& progress = nullptr);

}  // namespace tilepipe
