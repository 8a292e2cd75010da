#include <algorithm>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <system_error>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/cleanup.h>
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
                                const std::string& output_path, const std::string& error_path,
                                std::vector<std::string> variables) {
  const std::vector<const char*> arguments = c_strings(command);
  for (char** inherited = environ; inherited != nullptr && *inherited != nullptr; ++inherited) {
    const std::string_view entry = *inherited;
    const std::string_view name = entry.substr(0, entry.find('=') + 1);
    if (std::ranges::none_of(variables, [&](const auto& own) { return own.starts_with(name); }))
      variables.emplace_back(entry);
  }
  const std::vector<const char*> environment = c_strings(variables);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  // A group can be stopped with all that it started. But Ctrl-C then does not reach it by itself.
  if (cleans_up_on_signals()) posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };
  constexpr int kFlags = O_WRONLY | O_CREAT | O_TRUNC | O_APPEND;
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output_path.c_str(), kFlags, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, error_path.c_str(), kFlags, 0600);
  const auto spawn = [&]() -> absl::StatusOr<pid_t> {
    pid_t id = 0;
    const int error = posix_spawn(&id, arguments[0], &actions, &attributes,
                                  const_cast<char* const*>(arguments.data()),
                                  const_cast<char* const*>(environment.data()));
    if (error == 0) return id;
    return absl::FailedPreconditionError("cannot run " + command[0] + ": " +
                                         std::generic_category().message(error));
  };
  TILEPIPE_ASSIGN_OR_RETURN(ChildProcess child, ChildProcess::create(spawn));
  // A host that ignores SIGCHLD gets no status; callers then learn of a failure from the files.
  const int status = child.wait();
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace tilepipe::detail
