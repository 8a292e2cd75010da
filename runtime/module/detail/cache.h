// Compiled kernels on disk.
//
// An entry is one file: the binary, its metadata, and a last line with the format's version and a
// checksum. Tools read it as the cubin or library that it starts with. It appears by rename, so
// processes need no lock, and one whose checksum or key is wrong is built again.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <tilepipe/runtime/device/detail/digest.h>
#include <tilepipe/runtime/module/cache_config.h>

namespace tilepipe::detail {

// Tells builds of a shared library apart without loading it, by its size and its first page, which
// has the linker's build id.
absl::StatusOr<std::string> digest_of_library(const std::string& path);

struct CacheEntry {
  std::string binary;
  std::string log = {};
  std::vector<std::string> linked = {};
  std::string key = {};             // A digest of all that it was made from, but for the tools.
  std::string tools = {};           // A digest of the compiler and the libraries.
  std::string trace = {};           // Kept in a file of its own.
  std::filesystem::path path = {};  // Empty if it is not stored.
};

// None if the file is missing, damaged, in another format or for another key.
std::optional<CacheEntry> read_entry(const std::filesystem::path& path, const std::string& key);
// Replaces what is there, and sets `entry.path`.
absl::Status write_entry(const std::filesystem::path& path, CacheEntry& entry);

class Cache {
 public:
  static absl::StatusOr<Cache> open();

  const CacheConfig& config() const { return config_; }
  // This release's own folder. Empty if nothing is kept.
  std::filesystem::path folder() const;

  // Whatever tools made it.
  std::optional<CacheEntry> find_precompiled(const std::string& file, const std::string& key) const;
  std::optional<CacheEntry> find(const std::string& file, const std::string& key,
                                 const std::string& tools) const;
  // A cache that is full or read-only only costs time.
  void store(const std::string& file, CacheEntry& entry) const;

 private:
  explicit Cache(CacheConfig config) : config_(std::move(config)) {}
  void trim_to(u64 bytes) const;

  CacheConfig config_;
};

// Empty where the user has no cache folder.
std::filesystem::path cache_folder();

// For other results that are slow to make. `key` is a digest of all that they depend on.
absl::StatusOr<CacheEntry> find_or_build(const std::string& key, const char* extension,
                                         absl::FunctionRef<absl::StatusOr<std::string>()> build);

}  // namespace tilepipe::detail
