// A private folder that goes away with its owner.
#pragma once

#include <filesystem>
#include <fstream>
#include <string_view>
#include <system_error>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/cleanup.h>

namespace tilepipe::detail {

class ScratchFolder {
 public:
  static absl::StatusOr<ScratchFolder> create() {
    TILEPIPE_ASSIGN_OR_RETURN(TemporaryPath folder, TemporaryPath::scratch_folder());
    return ScratchFolder(std::move(folder));
  }

  std::filesystem::path path() const { return folder_.path(); }

  // Unlike `write_file` it does not wait for the disk.
  absl::Status put(const std::filesystem::path& name, std::string_view contents) const {
    const std::filesystem::path target = path() / name;
    const auto lock = postpone_cleanup();  // This would bring a removed folder back.
    std::error_code ignored;
    std::filesystem::create_directories(target.parent_path(), ignored);
    std::ofstream file(target, std::ios::binary);
    file << contents << std::flush;
    return file ? absl::OkStatus()
                : absl::ResourceExhaustedError("cannot write " + target.string());
  }

 private:
  explicit ScratchFolder(TemporaryPath folder) : folder_(std::move(folder)) {}

  TemporaryPath folder_;
};

}  // namespace tilepipe::detail
