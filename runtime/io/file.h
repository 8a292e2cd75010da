// Files that are read in parts, and written whole or not at all.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include <tilepipe/layout/base.h>

namespace tilepipe {

// A regular file. Any thread may read from it.
class InputFile {
 public:
  static absl::StatusOr<InputFile> open(const std::string& path);

  const std::string& path() const { return path_; }
  u64 size() const { return size_; }
  absl::Status read(u64 offset, std::span<u8> into) const;
  absl::StatusOr<std::string> read(u64 offset, u64 bytes) const;

 private:
  InputFile(std::string path, std::shared_ptr<const int> descriptor, u64 size)
      : path_(std::move(path)), descriptor_(std::move(descriptor)), size_(size) {}

  std::string path_;
  std::shared_ptr<const int> descriptor_;
  u64 size_;
};

absl::StatusOr<std::string> read_file(const std::string& path);

// Writes a `Draft` and publishes it, so that readers see the old file or the whole new one.
absl::Status write_file(const std::string& path, std::span<const std::string_view> pieces);
absl::Status write_file(const std::string& path, std::string_view contents);

// Whether it is a pipe, a device or a descriptor, to which a second `write_file` would add.
bool is_written_directly(const std::string& path);

// Whether both lead to one file, by any links. The file need not exist yet.
bool same_file(const std::string& path, const std::string& other);

// Whether `write_file` is likely to work, to ask before long work.
absl::Status check_writable(const std::string& path);

}  // namespace tilepipe
