#include <cerrno>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <system_error>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/module/detail/process.h>

namespace tilepipe::detail {

std::vector<const char*> c_strings(const std::vector<std::string>& words) {
  std::vector<const char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(word.c_str());
  pointers.push_back(nullptr);
  return pointers;
}

absl::StatusOr<int> run_process(const std::vector<std::string>& command,
                                const std::string& output_path, const std::string& error_path) {
  const std::vector<const char*> arguments = c_strings(command);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  constexpr int kFlags = O_WRONLY | O_CREAT | O_TRUNC | O_APPEND;
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output_path.c_str(), kFlags, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, error_path.c_str(), kFlags, 0600);
  pid_t child = 0;
  if (const int error = posix_spawn(&child, arguments[0], &actions, nullptr,
                                    const_cast<char* const*>(arguments.data()), environ)) {
    return absl::FailedPreconditionError("cannot run " + command[0] + ": " +
                                         std::generic_category().message(error));
  }
  // A host that ignores SIGCHLD gets no status; callers then learn of a failure from the files.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace tilepipe::detail
