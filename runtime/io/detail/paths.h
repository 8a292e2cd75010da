// What a path leads to, and the errors of using one.
#pragma once

#include <cerrno>
#include <filesystem>
#include <optional>
#include <string>

#include <absl/status/status.h>

namespace tilepipe::detail {

// "cannot ACTION 'PATH': " and the system's words for the error.
absl::Status os_error(const char* action, const std::string& path, int error = errno);

// Whether it is a pipe or a device.
bool is_stream(const std::string& path);

struct Destination {
  std::filesystem::path path;     // Where the file really is, or will be.
  std::optional<int> descriptor;  // If the way there is through one, as /dev/stdout's is.
};

Destination destination_of(const std::string& path);

}  // namespace tilepipe::detail
