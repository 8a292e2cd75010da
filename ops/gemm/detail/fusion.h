// Turns a `GemmEpilogue` into a kernel's config and params, for every op that has one. The device
// side is `apply_epilogue` in device/fused.h.
#pragma once

#include <tilepipe/ops/gemm/device/fused.h>
#include <tilepipe/ops/gemm/options.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe::detail {

// A product's sizes before its epilogue. `n` counts the rows of B, gates included.
struct ProductExtents {
  i64 m = 0;
  i64 n = 0;
  i64 groups = 1;        // Experts, or matrices of a batch.
  bool batched = false;  // D has a matrix for each.
};

struct Fusion {
  EpilogueConfig config;
  EpilogueParams params;
};

// Whether the gate and its value are limited. It refuses a limit that cannot take effect.
absl::StatusOr<bool> is_gate_limited(const GemmEpilogue& epilogue);

// Checks the epilogue, and the shape of D. `d_scales` is for a D that is requantised.
absl::StatusOr<Fusion> fuse(const GemmEpilogue& epilogue, const ProductExtents& product,
                            const TensorRef& d, const TensorRef* d_scales = nullptr);

// "{.bias = {true, DType::kBf16}}"
std::string spelling_of(const EpilogueConfig& config);

// A built-in module of one of the project's headers, and of the custom step if there is one. The
// kernel's type may use tilepipe's names unqualified.
Module fused_module(const std::string& header, const std::optional<CustomStep>& custom);

}  // namespace tilepipe::detail
