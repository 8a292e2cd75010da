// `column_sum`: out[n] = the sum over m of x[m, n], which is the gradient of a bias.
//
//   TILEPIPE_RETURN_IF_ERROR(column_sum(dy, dbias, stream));
//
// x and out are each bf16, f16 or f32, at any strides, and the sums are in f32. When anything is
// promised, the order of a sum depends on x's shape and type alone, so every device gives the same
// bits. Otherwise tiles of rows add atomically.
#pragma once

#include <vector>

#include <tilepipe/ops/reduce/tile_workspace.h>
#include <tilepipe/runtime/isa/options.h>

namespace tilepipe {

struct ColumnSumOptions {
  DeterministicMode deterministic = DeterministicMode::kNotGuaranteed;  // The mode may raise it.
  // With `column_sum_scratch_bytes` here the call neither allocates nor waits, and can be captured.
  // Without, it does both, unless nothing is promised and out is packed f32.
  Scratch scratch = {};
};

// Enough for either mode: at most 1 MiB + 4 bytes for each column.
absl::StatusOr<size_t> column_sum_scratch_bytes(const TensorRef& x);

absl::Status column_sum(const TensorRef& x, const TensorRef& out, const Stream& stream,
                        const ColumnSumOptions& options = {});

// All that it can need, for `precompile`.
// Without `all_types`, those for bf16 and f32.
std::vector<KernelSpec> column_sum_kernels(bool all_types = true);

}  // namespace tilepipe
