// A call of a 2:4 product, and its checks. Not part of the public interface.
#pragma once

#include <tilepipe/ops/gemm/problem.h>
#include <tilepipe/ops/sparse/format.h>

namespace tilepipe::detail {

struct SparseCall {
  const SparseRef& sparse;
  const TensorRef& dense;
  const TensorRef& d;
  const GemmOptions& options;
  bool swapped;  // B is the sparse operand.

  const char* op() const { return swapped ? "sparse_linear" : "sparse_gemm"; }
  const char* sparse_name() const { return swapped ? "b" : "a"; }
  Argument values() const { return {swapped ? "b.values" : "a.values", sparse.values}; }
  Argument other() const { return {swapped ? "a" : "b", dense}; }
  Argument metadata() const {
    if (sparse.packed_meta)
      return {swapped ? "b.packed_meta" : "a.packed_meta", *sparse.packed_meta};
    return {swapped ? "b.meta" : "a.meta", sparse.meta};
  }
};

absl::StatusOr<CheckedGemm> check_call(const SparseCall& call, const DeviceContext& device);

}  // namespace tilepipe::detail
