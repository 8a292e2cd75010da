// The checks and messages that the sparse ops share.
#pragma once

#include <string>

#include <tilepipe/ops/formats/sparse/device/detail/groups.h>
#include <tilepipe/ops/formats/sparse/format.h>

namespace tilepipe::detail {

absl::Status check_whole_groups(i64 k, DType dtype, GroupConfig config);
// A matrix of a type of `GROUP_CONFIG` whose rows are whole groups.
absl::Status check_dense(const char* name, const TensorRef& dense);
// The columns of metadata for a K that is whole groups.
absl::StatusOr<i64> meta_cols(DType dtype, DType meta_dtype, i64 k);
Extents packed_meta_shape(const TensorRef& values);

// Types and shapes. `name` is the whole matrix's.
absl::Status check_natural(const std::string& name, const SparseRef& matrix);
absl::Status check_packed(const std::string& name, const SparseRef& matrix);

// For a matrix that has passed `check_natural`.
MetadataMatrix natural_metadata(const SparseRef& matrix);

NumberKind kind_of(DType dtype);
absl::Status refusal(const SparseFault& fault);

// The code of one group in metadata that has passed `check_natural`.
u32 code_at(const HostTensor& meta, i64 row, i64 group);

}  // namespace tilepipe::detail
