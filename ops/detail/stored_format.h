// How the metadata of a tensor file names its format and version.
#pragma once

#include <string>

#include <absl/strings/escaping.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe::detail::stored {

inline constexpr const char* kFormatKey = "tilepipe_format";
inline constexpr const char* kVersionKey = "tilepipe_format_version";
inline constexpr const char* kVersion = "1";
inline constexpr const char* kBlockKey = "tilepipe_block";
// Packed values cannot tell an odd K from the even one after it.
inline constexpr const char* kColumnsKey = "tilepipe_columns";
inline constexpr const char* kFp8Name = "fp8-block";
inline constexpr const char* kSparseName = "sparse";

inline std::string metadata_or(const TensorFile& file, const char* key,
                               const std::string& fallback) {
  const auto found = file.metadata().find(key);
  return found == file.metadata().end() ? fallback : absl::CEscape(found->second);
}

// `found` is the format that the tensors show. A file that names none passes.
inline absl::Status check_version(const TensorFile& file, const std::string& found) {
  const std::string format = metadata_or(file, kFormatKey, found);
  const std::string version = metadata_or(file, kVersionKey, kVersion);
  if (format == found && version == kVersion) return absl::OkStatus();
  return bad_argument(
      "'%s' says that it is of the format %s, version %s; its tensors are %s, of which this "
      "tilepipe reads version %s",
      file.path(), format, version, found, kVersion);
}

}  // namespace tilepipe::detail::stored
