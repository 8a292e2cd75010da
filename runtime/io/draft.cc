#include <cerrno>
#include <fcntl.h>
#include <filesystem>
#include <optional>
#include <random>
#include <sys/stat.h>
#include <unistd.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/cleanup.h>
#include <tilepipe/runtime/io/detail/paths.h>
#include <tilepipe/runtime/io/draft.h>
#include <tilepipe/runtime/io/file.h>

namespace tilepipe {

struct Draft::State {
  explicit State(std::string path) : name(std::move(path)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (descriptor >= 0) close(descriptor);
  }

  absl::Status fail() { return usable = detail::os_error("write", name); }

  std::string name;  // As the caller gave it.
  std::filesystem::path target;
  std::optional<TemporaryPath> hidden;  // None for what is written directly.
  int descriptor = -1;
  absl::Status usable;
};

Draft::Draft(std::unique_ptr<State> state) : state_(std::move(state)) {}
Draft::Draft(Draft&&) noexcept = default;
Draft& Draft::operator=(Draft&&) noexcept = default;
Draft::~Draft() = default;

absl::StatusOr<Draft> Draft::beside(const std::string& path, bool is_folder) {
  auto state = std::make_unique<State>(path);
  state->target = detail::destination_of(path).path;
  std::random_device entropy;
  const std::string hidden =
      state->target.parent_path() / absl::StrFormat(".tilepipe-%08x%08x", entropy(), entropy());
  const auto make = [&]() -> absl::StatusOr<std::string> {
    if (is_folder && mkdir(hidden.c_str(), 0777) != 0) return state->fail();
    const int flags = is_folder ? O_RDONLY | O_DIRECTORY : O_WRONLY | O_CREAT | O_EXCL;
    state->descriptor = open(hidden.c_str(), flags | O_CLOEXEC, 0666);
    if (state->descriptor >= 0) return hidden;
    absl::Status failure = state->fail();
    if (is_folder) rmdir(hidden.c_str());
    return failure;
  };
  TILEPIPE_ASSIGN_OR_RETURN(state->hidden, TemporaryPath::create(make));
  return Draft(std::move(state));
}

absl::StatusOr<Draft> Draft::file(const std::string& path) {
  TILEPIPE_RETURN_IF_ERROR(check_writable(path));
  if (!is_written_directly(path)) return beside(path, false);
  const std::optional<int> descriptor = detail::destination_of(path).descriptor;
  auto state = std::make_unique<State>(path);
  // Opened anew, a file that the shell appends to would be written from its start.
  state->descriptor = descriptor ? fcntl(*descriptor, F_DUPFD_CLOEXEC, 0)
                                 : open(path.c_str(), O_WRONLY | O_CLOEXEC);
  if (state->descriptor < 0) return state->fail();
  return Draft(std::move(state));
}

absl::StatusOr<Draft> Draft::folder(const std::string& path) {
  if (path.empty()) return bad_argument("the output's path is empty");
  if (path.size() > 1 && path.ends_with('/')) return folder(path.substr(0, path.size() - 1));
  if (std::error_code error;
      std::filesystem::exists(path, error) &&
      !(std::filesystem::is_directory(path, error) && std::filesystem::is_empty(path, error))) {
    return bad_argument("'%s' exists; it must be a new or an empty folder", path);
  }
  // Nothing can be renamed over one, and that would show only when all is written.
  if (struct stat own{}, parent{}; stat(path.c_str(), &own) == 0 &&
                                   stat((path + "/..").c_str(), &parent) == 0 &&
                                   own.st_dev != parent.st_dev) {
    return bad_argument("'%s' is a mount point; name a new folder inside it", path);
  }
  return beside(path, true);
}

const std::string& Draft::path() const {
  return state_->hidden ? state_->hidden->path() : state_->name;
}

absl::Status Draft::append(std::string_view bytes) {
  while (state_->usable.ok() && !bytes.empty()) {
    const ssize_t written = write(state_->descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return state_->fail();
    if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
  }
  return state_->usable;
}

absl::Status Draft::publish() {
  State& state = *state_;
  TILEPIPE_RETURN_IF_ERROR(state.usable);
  if (state.hidden) {
    if (struct stat old{}; stat(state.target.c_str(), &old) == 0)
      fchmod(state.descriptor, old.st_mode & 0777);
    if (fsync(state.descriptor) != 0) return state.fail();
    // A folder that is being removed must not take the destination's name.
    const auto lock = detail::postpone_cleanup();
    if (rename(path().c_str(), state.target.c_str()) != 0) return state.fail();
  }
  state.usable = absl::FailedPreconditionError("'" + state.name + "' is published already");
  return absl::OkStatus();
}

}  // namespace tilepipe
