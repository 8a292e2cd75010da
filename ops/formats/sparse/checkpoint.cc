#include <tilepipe/ops/detail/stored_format.h>
#include <tilepipe/ops/formats/sparse/checkpoint.h>

namespace tilepipe {
namespace {

using namespace detail::stored;

constexpr std::string_view kMetaSuffix = "_meta";
constexpr const char* kFormat = "sparse";

std::string meta_of(const std::string& name) { return name + std::string(kMetaSuffix); }

}  // namespace

absl::StatusOr<bool> is_stored_as_sparse(const TensorFile& file, const std::string& name) {
  if (!file.contains(name)) return false;
  if (file.contains(meta_of(name))) return true;
  if (name == "weight" && metadata_or(file, kFormatKey, "") == kFormat)
    return bad_argument("'%s' says that it is sparse, but has no '%s'", file.path(), meta_of(name));
  return false;
}

bool is_sparse_metadata(const TensorFile& file, const std::string& name) {
  return name.ends_with(kMetaSuffix) &&
         file.contains(name.substr(0, name.size() - kMetaSuffix.size()));
}

absl::StatusOr<HostSparse> read_sparse(const TensorFile& file, const std::string& name) {
  TILEPIPE_RETURN_IF_ERROR(check_version(file, kFormat));
  HostSparse matrix;
  TILEPIPE_ASSIGN_OR_RETURN(matrix.values, file.read(name));
  TILEPIPE_ASSIGN_OR_RETURN(matrix.meta, file.read(meta_of(name)));
  TILEPIPE_RETURN_IF_ERROR(in_context(file.describe(name), check_metadata(matrix)));
  return matrix;
}

absl::Status write_sparse(const std::string& path, const HostSparse& matrix) {
  TILEPIPE_RETURN_IF_ERROR(check_metadata(matrix));
  return write_safetensors(path, {{"weight", &matrix.values}, {meta_of("weight"), &matrix.meta}},
                           {{kFormatKey, kFormat}, {kVersionKey, kVersion}});
}

}  // namespace tilepipe
