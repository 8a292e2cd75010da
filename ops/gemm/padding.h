// The rows of a grouped product's D that no expert has, which the product leaves unwritten.
//
//   TILEPIPE_RETURN_IF_ERROR(grouped_gemm(tokens, experts, d, groups, stream));
//   TILEPIPE_RETURN_IF_ERROR(clear_padding(d, groups, stream));
#pragma once

#include <vector>

#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe {

// Writes zeros to those rows alone, and for FP8 to their scales. It does not wait, so a graph of it
// follows the counts. Groups along K leave no such rows.
absl::Status clear_padding(const GemmOperand& d, const Groups& groups, const Stream& stream);

// For `precompile`.
std::vector<KernelSpec> clear_padding_kernels();

}  // namespace tilepipe
