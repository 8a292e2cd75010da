#include "guest.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <optional>
#include <spawn.h>
#include <system_error>
#include <unistd.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/cleanup.h>
#include <tilepipe/runtime/io/journal.h>

namespace tilepipe::cli {
namespace {

// A library that is already loaded answers to its name, whatever the program's RPATH says.
constexpr std::array kPreloaded{"libcudart.so.13", "libcudart.so.12", "libcuda.so.1", "libcuda.so"};
constexpr std::array kPassedSignals{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};

std::atomic<pid_t> guest_id = 0;

void pass_signal(int number, siginfo_t* info, void* /*context*/) {
  // The terminal's keys reach the whole process group by themselves.
  const bool from_keys = info->si_code == SI_KERNEL && number != SIGHUP;
  if (const pid_t id = guest_id; id != 0 && !from_keys) kill(id, number);
}

// While it lives, this process outlasts those signals, to list the findings.
class PassedSignals {
 public:
  explicit PassedSignals(pid_t id) {
    guest_id = id;
    struct sigaction action{};
    action.sa_sigaction = pass_signal;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    for (size_t i = 0; i < kPassedSignals.size(); ++i)
      sigaction(kPassedSignals[i], &action, &before_[i]);
  }
  PassedSignals(const PassedSignals&) = delete;
  PassedSignals& operator=(const PassedSignals&) = delete;
  ~PassedSignals() {
    guest_id = 0;
    for (size_t i = 0; i < kPassedSignals.size(); ++i)
      sigaction(kPassedSignals[i], &before_[i], nullptr);
  }

 private:
  std::array<struct sigaction, kPassedSignals.size()> before_{};
};

// The loader splits its list at spaces and colons, and expands what follows a $.
absl::StatusOr<std::string> path_for_loader(const std::string& folder, const std::string& scratch) {
  const auto is_plain = [](const std::string& path) {
    return path.find_first_of(" :$") == path.npos;
  };
  if (is_plain(folder)) return folder;
  std::string link = scratch + "/cuda";
  std::error_code error;
  std::filesystem::create_directory_symlink(folder, link, error);
  if (!error && is_plain(link)) return link;
  return bad_argument(
      "the loader cannot take '%s', for its space, colon or $; set TMPDIR to a "
      "folder with none of those",
      folder);
}

std::vector<std::string> guest_environment(const std::string& folder, const std::string& journal) {
  std::string libraries;
  for (const char* name : kPreloaded) libraries += folder + "/" + name + ":";
  const auto own = [](const char* name) {
    const char* const value = std::getenv(name);
    return std::string(value == nullptr ? "" : value);
  };
  const std::map<std::string, std::string> changed{
      {Journal::kVariable, journal},
      {"LD_PRELOAD", libraries + own("LD_PRELOAD")},
      // A sanitized program would refuse to start after another library.
      {"ASAN_OPTIONS", "verify_asan_link_order=0:" + own("ASAN_OPTIONS")}};
  std::vector<std::string> variables;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string variable = *each;
    if (!changed.contains(variable.substr(0, variable.find('=')))) variables.push_back(variable);
  }
  for (const auto& [name, value] : changed)
    variables.push_back(absl::StrFormat("%s=%s", name, value));
  return variables;
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

absl::StatusOr<pid_t> spawn(std::vector<std::string> command, std::vector<std::string> variables) {
  // The command ignores these for its own sake.
  sigset_t restored;
  sigemptyset(&restored);
  sigaddset(&restored, SIGPIPE);
  sigaddset(&restored, SIGXFSZ);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &restored);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  pid_t id = 0;
  const int error = posix_spawnp(&id, command[0].c_str(), nullptr, &attributes,
                                 pointers_to(command).data(), pointers_to(variables).data());
  posix_spawnattr_destroy(&attributes);
  if (error == 0) return id;
  const bool searched = error == ENOENT && command[0].find('/') == std::string::npos;
  return bad_argument("cannot run '%s': %s", command[0],
                      searched ? "it is not on PATH; name a program in this folder with ./"
                               : std::generic_category().message(error));
}

}  // namespace

absl::StatusOr<std::string> find_stand_ins() {
#ifdef TILEPIPE_BUILT_STAND_INS
  std::error_code error;
  const std::filesystem::path own = std::filesystem::read_symlink("/proc/self/exe", error);
  std::filesystem::path folder;
  for (const char* relative : {TILEPIPE_BUILT_STAND_INS, TILEPIPE_INSTALLED_STAND_INS}) {
    folder = (own.parent_path() / relative).lexically_normal();
    if (std::ranges::all_of(kPreloaded, [&](const char* name) {
          return std::filesystem::exists(folder / name, error);
        }))
      return folder.string();
  }
  return absl::NotFoundError(absl::StrFormat(
      "run needs the package's libraries in '%s', which are missing", folder.string()));
#else
  return absl::UnimplementedError(
      "run needs a build of tilepipe with the CUDA Toolkit, and this one has none");
#endif
}

absl::StatusOr<int> run_guest(const std::vector<std::string>& command, const std::string& stand_ins,
                              const std::string& scratch, const std::string& journal) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string folder, path_for_loader(stand_ins, scratch));
  // Where this is ignored, the guest's status would be thrown away.
  std::signal(SIGCHLD, SIG_DFL);
  std::optional<PassedSignals> signals;
  TILEPIPE_ASSIGN_OR_RETURN(ChildProcess guest, ChildProcess::create([&] {
                              absl::StatusOr<pid_t> id =
                                  spawn(command, guest_environment(folder, journal));
                              if (id.ok()) signals.emplace(*id);
                              return id;
                            }));
  return guest.wait();
}

}  // namespace tilepipe::cli
