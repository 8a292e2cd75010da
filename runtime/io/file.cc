#include <cerrno>
#include <fcntl.h>
#include <filesystem>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/detail/paths.h>
#include <tilepipe/runtime/io/draft.h>
#include <tilepipe/runtime/io/file.h>

namespace tilepipe {

using detail::os_error;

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

bool is_written_directly(const std::string& path) {
  return detail::is_stream(path) || detail::destination_of(path).descriptor;
}

bool same_file(const std::string& path, const std::string& other) {
  // `std::filesystem::equivalent` refuses pipes and devices.
  struct stat first{};
  struct stat second{};
  if (stat(path.c_str(), &first) == 0 && stat(other.c_str(), &second) == 0)
    return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
  return detail::destination_of(path).path == detail::destination_of(other).path;
}

absl::Status check_writable(const std::string& path) {
  if (path.empty()) return bad_argument("the output's path is empty");
  std::error_code ignored;
  if (path.ends_with('/') || std::filesystem::is_directory(path, ignored))
    return os_error("write", path, EISDIR);
  const detail::Destination destination = detail::destination_of(path);
  if (destination.descriptor) {
    const bool reads = (fcntl(*destination.descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY;
    return reads ? os_error("write", path, EBADF) : absl::OkStatus();
  }
  if (std::filesystem::exists(path, ignored) && access(path.c_str(), W_OK) != 0)
    return os_error("write", path);
  if (detail::is_stream(path)) return absl::OkStatus();
  const std::filesystem::path folder = destination.path.parent_path() / ".";
  return access(folder.c_str(), W_OK | X_OK) == 0 ? absl::OkStatus() : os_error("write", path);
}

absl::Status write_file(const std::string& path, std::span<const std::string_view> pieces) {
  TILEPIPE_ASSIGN_OR_RETURN(Draft draft, Draft::file(path));
  for (const std::string_view piece : pieces) TILEPIPE_RETURN_IF_ERROR(draft.append(piece));
  return draft.publish();
}

absl::Status write_file(const std::string& path, std::string_view contents) {
  return write_file(path, {&contents, 1});
}

}  // namespace tilepipe
