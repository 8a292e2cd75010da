// Tensor files: safetensors and NumPy's .npy. Only the header and the tensors asked for are read.
//
//   TILEPIPE_ASSIGN_OR_RETURN(TensorFile file, TensorFile::open("model.safetensors"));
//   TILEPIPE_ASSIGN_OR_RETURN(HostTensor weight, file.read("lm_head.weight"));
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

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
  size_t shard = 0;
};

struct FileIndex {
  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;
};

// Of a safetensors header, as the format limits it, and of an index or a config.
inline constexpr u64 kMaxHeaderBytes = 100'000'000;
absl::StatusOr<std::string> read_text(const std::string& path);

absl::StatusOr<FileIndex> index_npy(const InputFile& file);
absl::StatusOr<FileIndex> index_safetensors(const InputFile& file);

}  // namespace detail

// Copies share their files. Any thread may read.
class TensorFile {
 public:
  // Knows the format by its first bytes, not by the name. Refuses a header above 100 MB, and one
  // that disagrees with itself or with the file's size.
  static absl::StatusOr<TensorFile> open(const std::string& path);

  // Also a model's folder or its index of shards, or one of those shards: then it has the tensors
  // of them all. A shard that is missing is an error only when one of its tensors is read.
  static absl::StatusOr<TensorFile> open_model(const std::string& path);
  // The same for a file that is open.
  absl::StatusOr<TensorFile> with_other_shards() const;

  const std::string& path() const { return contents_->path; }
  // In order. The one tensor of an .npy file is named "".
  std::vector<std::string> names() const { return names_starting(""); }
  std::vector<std::string> names_starting(const std::string& prefix) const;
  bool contains(const std::string& name) const { return index().tensors.contains(name); }
  // From the header alone. Nothing for a name that is missing or a type that cannot be read.
  std::optional<DType> dtype_of(const std::string& name) const;
  // From the header alone, or the error that `read` would give. It has no data.
  absl::StatusOr<TensorRef> header_of(const std::string& name) const;
  const Metadata& metadata() const { return index().metadata; }

  // The files that are read, with any index.
  std::vector<std::string> paths() const;
  // The file that holds a tensor, or "".
  std::string path_of(const std::string& name) const;
  // Where the model's config.json would be, with a slash if it is not empty, if this is a model.
  std::optional<std::string> model_folder() const;
  // For a file that is named as a shard and has no index: that index's path. The other tensors are
  // then those of the files that are named like it.
  std::optional<std::string> missing_index() const;

  // Row-major, in the host's byte order. F4 comes as one e2m1 in each byte. For a name that is
  // missing, the error lists those present.
  absl::StatusOr<HostTensor> read(const std::string& name) const;
  // "a, b, c", shortened if there are many; those most like `near` come first.
  std::string list_names(const std::string& near = "") const;
  // "'name' in 'path'", for a message. A file's names may hold anything, so this one is escaped.
  std::string describe(const std::string& name) const;

 private:
  struct Contents {
    std::string path;
    std::vector<InputFile> files = {};
    detail::FileIndex index = {};
    std::string folder = {};
    std::string index_path = {};
    bool lacks_index = false;
  };
  class Merger;

  explicit TensorFile(Contents contents)
      : contents_(std::make_shared<const Contents>(std::move(contents))) {}
  const detail::FileIndex& index() const { return contents_->index; }

  std::shared_ptr<const Contents> contents_;
};

// These write the file whole or not at all.
absl::Status write_safetensors(const std::string& path,
                               const std::map<std::string, const HostTensor*>& tensors,
                               const Metadata& metadata = {});
// The same for tensors that need not be in memory together. `headers` have no data, and `produce`
// gives each one's elements to its sink, in row-major pieces of that type. It is mostly asked in
// the order given, which changes only to keep every tensor aligned.
using TensorSink = absl::FunctionRef<absl::Status(const HostTensor& piece)>;
absl::Status stream_safetensors(
    const std::string& path, std::vector<std::pair<std::string, TensorRef>> headers,
    absl::FunctionRef<absl::Status(const std::string& name, TensorSink sink)> produce,
    const Metadata& metadata = {});
// NumPy has no bf16 and no fp8: convert those to f32 first.
absl::Status write_npy(const std::string& path, const HostTensor& tensor);

}  // namespace tilepipe
