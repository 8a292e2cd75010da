#include <system_error>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include <tilepipe/runtime/io/detail/paths.h>

namespace tilepipe::detail {

absl::Status os_error(const char* action, const std::string& path, int error) {
  const auto code = error == ENOENT                      ? absl::StatusCode::kNotFound
                    : error == ENOSPC || error == EDQUOT ? absl::StatusCode::kResourceExhausted
                                                         : absl::StatusCode::kFailedPrecondition;
  return {code, absl::StrFormat("cannot %s '%s': %s", action, path,
                                std::generic_category().message(error))};
}

bool is_stream(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_other(std::filesystem::status(path, ignored));
}

Destination destination_of(const std::string& path) {
  namespace fs = std::filesystem;
  constexpr int kMaxLinks = 40;  // As in Linux.
  std::error_code error;
  fs::path real = fs::absolute(path, error);
  // `weakly_canonical` stops at a link whose target is not there yet.
  for (int hops = 0; hops < kMaxLinks && fs::is_symlink(real, error); ++hops) {
    if (int descriptor = 0; absl::SimpleAtoi(real.filename().string(), &descriptor) &&
                            fs::equivalent(real.parent_path(), "/proc/self/fd", error)) {
      return {real, descriptor};
    }
    real = real.parent_path() / fs::read_symlink(real, error);
  }
  real = fs::weakly_canonical(real, error);
  return {error ? fs::path(path) : real, std::nullopt};
}

}  // namespace tilepipe::detail
