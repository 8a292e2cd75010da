#include <cerrno>
#include <fcntl.h>
#include <filesystem>
#include <random>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/file.h>

namespace tilepipe {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxLinks = 40;  // As in Linux.

absl::Status os_error(const char* action, const std::string& path, int error = errno) {
  const auto code = error == ENOENT                      ? absl::StatusCode::kNotFound
                    : error == ENOSPC || error == EDQUOT ? absl::StatusCode::kResourceExhausted
                                                         : absl::StatusCode::kFailedPrecondition;
  return {code, absl::StrFormat("cannot %s '%s': %s", action, path,
                                std::generic_category().message(error))};
}

// The errno, or 0.
int write_all(int descriptor, std::span<const std::string_view> pieces) {
  for (std::string_view rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = ::write(descriptor, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return errno;
      if (written > 0) rest.remove_prefix(static_cast<size_t>(written));
    }
  }
  return 0;
}

bool is_stream(const std::string& path) {
  std::error_code ignored;
  return fs::is_other(fs::status(path, ignored));
}

// Where the file really is, or will be.
fs::path resolved(const std::string& path) {
  std::error_code error;
  fs::path real = fs::absolute(path, error);
  // `weakly_canonical` stops at a link whose target is not there yet.
  for (int hops = 0; hops < kMaxLinks && fs::is_symlink(real, error); ++hops) {
    real = real.parent_path() / fs::read_symlink(real, error);
  }
  real = fs::weakly_canonical(real, error);
  return error ? fs::path(path) : real;
}

}  // namespace

absl::StatusOr<InputFile> InputFile::open(const std::string& path) {
  // Opening a pipe would otherwise wait for a writer.
  const int opened = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (opened < 0) return os_error("open", path);
  std::shared_ptr<const int> descriptor(new int(opened), [](const int* owned) {
    close(*owned);
    delete owned;
  });
  struct stat status{};
  if (fstat(opened, &status) != 0) return os_error("read", path);
  if (!S_ISREG(status.st_mode)) {
    return bad_argument("'%s' is a %s, not a regular file", path,
                        S_ISDIR(status.st_mode) ? "folder" : "pipe or a device");
  }
  return InputFile(path, std::move(descriptor), static_cast<u64>(status.st_size));
}

absl::Status InputFile::read(u64 offset, std::span<u8> into) const {
  while (!into.empty()) {
    const ssize_t count = pread(*descriptor_, into.data(), into.size(), static_cast<off_t>(offset));
    if (count == 0) return bad_argument("'%s' is truncated: it ends at byte %d", path_, offset);
    if (count < 0 && errno != EINTR) return os_error("read", path_);
    if (count < 0) continue;
    into = into.subspan(static_cast<size_t>(count));
    offset += static_cast<u64>(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::read(u64 offset, u64 bytes) const {
  if (offset > size_ || bytes > size_ - offset) {
    return bad_argument("'%s' is truncated: it has %d bytes, and needs %d more after byte %d",
                        path_, size_, bytes, offset);
  }
  std::string text(bytes, '\0');
  TILEPIPE_RETURN_IF_ERROR(read(offset, {reinterpret_cast<u8*>(text.data()), text.size()}));
  return text;
}

absl::StatusOr<std::string> read_file(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
  return file.read(0, file.size());
}

absl::Status check_writable(const std::string& path) {
  if (path.empty()) return bad_argument("the output's path is empty");
  std::error_code ignored;
  if (path.ends_with('/') || fs::is_directory(path, ignored))
    return os_error("write", path, EISDIR);
  if (fs::exists(path, ignored) && access(path.c_str(), W_OK) != 0) return os_error("write", path);
  if (is_stream(path)) return absl::OkStatus();
  const fs::path folder = resolved(path).parent_path() / ".";
  return access(folder.c_str(), W_OK | X_OK) == 0 ? absl::OkStatus() : os_error("write", path);
}

absl::Status write_file(const std::string& path, std::span<const std::string_view> pieces) {
  TILEPIPE_RETURN_IF_ERROR(check_writable(path));
  const bool direct = is_stream(path);
  const fs::path target = resolved(path);
  std::random_device entropy;
  const fs::path draft =
      target.parent_path() / absl::StrFormat(".tilepipe-%08x%08x", entropy(), entropy());
  const int descriptor = direct
                             ? ::open(path.c_str(), O_WRONLY | O_CLOEXEC)
                             : ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) return os_error("write", path);
  const absl::Cleanup tidy = [&] {
    close(descriptor);
    if (!direct) unlink(draft.c_str());
  };
  if (const int error = write_all(descriptor, pieces)) return os_error("write", path, error);
  if (direct) return absl::OkStatus();
  if (struct stat old{}; stat(target.c_str(), &old) == 0) fchmod(descriptor, old.st_mode & 0777);
  if (fsync(descriptor) != 0 || rename(draft.c_str(), target.c_str()) != 0)
    return os_error("write", path);
  return absl::OkStatus();
}

absl::Status write_file(const std::string& path, std::string_view contents) {
  return write_file(path, {&contents, 1});
}

}  // namespace tilepipe
