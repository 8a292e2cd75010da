// Compiled kernels on disk. Not part of the public interface.
//
// An entry is one file: the binary, and then a digest of its key and its bytes. It appears by
// rename, so processes need no lock, and one whose digest is wrong is built again.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace tilepipe::detail {

// 32 hex digits that depend on each piece, and on where one ends.
std::string digest_of(std::initializer_list<std::string_view> pieces);

// Empty where the user has no cache folder.
std::filesystem::path cache_folder();

struct CacheEntry {
  std::string binary;
  std::filesystem::path path;  // Empty if it could not be stored.
};

absl::StatusOr<CacheEntry> find_or_build(const std::string& key, const char* extension,
                                         absl::FunctionRef<absl::StatusOr<std::string>()> build);

}  // namespace tilepipe::detail
