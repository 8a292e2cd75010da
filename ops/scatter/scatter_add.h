// `scatter_add`: out[index[i]] += alpha * source[i] for each i, like PyTorch's `index_add_` along
// the first dimension. For the second of a matrix, pass both `transposed()`.
//
//   TILEPIPE_RETURN_IF_ERROR(scatter_add(embedding_grads, tokens, grads, stream,
//                                        {.deterministic = DeterministicMode::kRunToRun}));
//
// `index` is i32 or i64, of shape [n]. `source` is [n, ...] and `out` [rows, ...], both f16, bf16,
// f32, f64 or an integer of 32 or 64 bits. Strides are free, as long as the dimensions after the
// first can be seen as one. A row whose index is negative or too large is skipped and reported.
#pragma once

#include <vector>

#include <tilepipe/ops/scatter/workspace.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe {

struct ScatterAddOptions {
  DeterministicMode deterministic = DeterministicMode::kNotGuaranteed;  // The mode may raise it.
  // Each product is rounded to the element's type. For integers it is a whole number.
  double alpha = 1;
  // With one, stray indices are reported by its `check`. Without, the call allocates, waits for the
  // device and reports them itself.
  const AtomicsWorkspace* workspace = nullptr;
};

absl::Status scatter_add(const TensorRef& out, const TensorRef& index, const TensorRef& source,
                         const Stream& stream, const ScatterAddOptions& options = {});

// All that this and `launch_with_atomics` can need, for `precompile`.
// Without `all_types`, those that add bf16 and f32.
std::vector<KernelSpec> scatter_kernels(bool all_types = true);

}  // namespace tilepipe
