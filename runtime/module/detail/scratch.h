// A private folder that goes away with its owner.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string_view>
#include <system_error>

#include <absl/status/statusor.h>

namespace tilepipe::detail {

class ScratchFolder {
 public:
  static absl::StatusOr<ScratchFolder> create() {
    std::error_code error;
    std::string pattern = std::filesystem::temp_directory_path(error) / "tilepipe-XXXXXX";
    if (error || mkdtemp(pattern.data()) == nullptr) {
      return absl::FailedPreconditionError(
          "cannot make a temporary folder; set TMPDIR to one that can be written");
    }
    return ScratchFolder(std::filesystem::absolute(pattern, error));
  }

  const std::filesystem::path& path() const { return *path_; }

  // Unlike `write_file` it does not wait for the disk.
  absl::Status put(const std::filesystem::path& name, std::string_view contents) const {
    const std::filesystem::path target = path() / name;
    std::error_code ignored;
    std::filesystem::create_directories(target.parent_path(), ignored);
    std::ofstream file(target, std::ios::binary);
    file << contents << std::flush;
    return file ? absl::OkStatus()
                : absl::ResourceExhaustedError("cannot write " + target.string());
  }

 private:
  struct Remove {
    void operator()(const std::filesystem::path* path) const {
      std::error_code ignored;
      std::filesystem::remove_all(*path, ignored);
      delete path;
    }
  };
  explicit ScratchFolder(const std::filesystem::path& path)
      : path_(new std::filesystem::path(path)) {}

  std::unique_ptr<const std::filesystem::path, Remove> path_;
};

}  // namespace tilepipe::detail
