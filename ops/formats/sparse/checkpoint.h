// Compressed 2:4 matrices in safetensors files: `NAME` holds the kept values, and `NAME_meta` the
// natural metadata.
//
//   TILEPIPE_RETURN_IF_ERROR(write_sparse("weight.safetensors", compressed));
//   TILEPIPE_ASSIGN_OR_RETURN(HostSparse weight, read_sparse(file, "weight"));
#pragma once

#include <string>

#include <tilepipe/ops/formats/sparse/format.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {

// Whether the tensor has metadata beside it. A file that says it is sparse and lacks that is an
// error, since the values mean nothing alone.
absl::StatusOr<bool> is_stored_as_sparse(const TensorFile& file, const std::string& name);

// Whether the tensor is the metadata of another in the file.
bool is_sparse_metadata(const TensorFile& file, const std::string& name);

// Refuses another format or version, parts that disagree, and illegal metadata.
absl::StatusOr<HostSparse> read_sparse(const TensorFile& file, const std::string& name);

// As `weight` and `weight_meta`, with the format and its version in the file's metadata. It
// refuses what `read_sparse` would.
absl::Status write_sparse(const std::string& path, const HostSparse& matrix);

}  // namespace tilepipe
