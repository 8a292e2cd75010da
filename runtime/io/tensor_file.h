// Tensor files: safetensors and NumPy's .npy. Only the header and the tensors asked for are read.
//
//   TILEPIPE_ASSIGN_OR_RETURN(TensorFile file, TensorFile::open("model.safetensors"));
//   TILEPIPE_ASSIGN_OR_RETURN(HostTensor weight, file.read("lm_head.weight"));
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <tilepipe/runtime/device/tensor.h>
#include <tilepipe/runtime/io/file.h>

namespace tilepipe {

using Metadata = std::map<std::string, std::string>;

namespace detail {

// One tensor as a header describes it.
struct StoredTensor {
  absl::StatusOr<DType> dtype;  // A type that cannot be read is an error only once it is asked for.
  Extents shape;
  u64 offset = 0;
  bool column_major = false;
  bool big_endian = false;
  bool long_double = false;  // Read as f64.
};

struct FileIndex {
  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;
};

absl::StatusOr<FileIndex> index_npy(const InputFile& file);
absl::StatusOr<FileIndex> index_safetensors(const InputFile& file);

}  // namespace detail

class TensorFile {
 public:
  // Knows the format by its first bytes, not by the name. Refuses a header above 100 MB, and one
  // that disagrees with itself or with the file's size.
  static absl::StatusOr<TensorFile> open(const std::string& path);

  const std::string& path() const { return file_.path(); }
  // In order. The one tensor of an .npy file is named "".
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return index_.tensors.contains(name); }
  // From the header alone. Nothing for a name that is missing or a type that cannot be read.
  std::optional<DType> dtype_of(const std::string& name) const;
  const Metadata& metadata() const { return index_.metadata; }

  // Row-major, in the host's byte order. For a name that is missing, the error lists those present.
  absl::StatusOr<HostTensor> read(const std::string& name) const;
  // "a, b, c", shortened if there are many; those most like `near` come first.
  std::string list_names(const std::string& near = "") const;
  // "'name' in 'path'", for a message. A file's names may hold anything, so this one is escaped.
  std::string describe(const std::string& name) const;

 private:
  TensorFile(InputFile file, detail::FileIndex index)
      : file_(std::move(file)), index_(std::move(index)) {}

  InputFile file_;
  detail::FileIndex index_;
};

// Both write the file whole or not at all.
absl::Status write_safetensors(const std::string& path,
                               const std::map<std::string, const HostTensor*>& tensors,
                               const Metadata& metadata = {});
// NumPy has no bf16 and no fp8: convert those to f32 first.
absl::Status write_npy(const std::string& path, const HostTensor& tensor);

}  // namespace tilepipe
