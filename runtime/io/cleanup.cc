#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <pthread.h>
#include <semaphore.h>
#include <set>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/cleanup.h>

namespace tilepipe {
namespace {

struct Leftovers {
  std::mutex mutex;
  std::set<std::string> paths;
  std::set<pid_t> children;
  std::set<const std::function<void()>*> savers;
};

std::atomic<bool> watching_signals = false;
std::atomic<int> caught_signal = 0;
sem_t signal_came;
thread_local bool holds_leftovers = false;

void start_cleaner();

// Never destroyed, since a signal may come during `exit`.
Leftovers*& leftovers() {
  static Leftovers* current = [] {
    // A forked process owns none of its parent's, and has only the thread that forked.
    pthread_atfork(nullptr, nullptr, [] {
      [[maybe_unused]] static Leftovers* volatile inherited = nullptr;  // For leak checkers.
      inherited = std::exchange(leftovers(), new Leftovers);
      if (watching_signals) start_cleaner();
    });
    return new Leftovers;
  }();
  return current;
}

void remove_tree(const std::string& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

int stop_process(pid_t id) {
  using namespace std::chrono_literals;
  const bool leader = getpgid(id) == id;
  const pid_t target = leader ? -id : id;
  const auto start = std::chrono::steady_clock::now();
  kill(target, leader ? SIGKILL : SIGTERM);
  int status = 0;
  while (waitpid(target, &status, WNOHANG) >= 0) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > 2s) kill(target, SIGKILL);
    if (waited > 30s) break;  // It is stuck in a driver.
    std::this_thread::sleep_for(1ms);
  }
  return status;
}

// A handler may neither lock nor allocate, so it wakes a thread that does the work.
void note_signal(int number) {
  if (int none = 0; caught_signal.compare_exchange_strong(none, number)) sem_post(&signal_came);
}

void start_cleaner() {
  std::thread([] {
    while (sem_wait(&signal_came) != 0) {
    }
    const std::lock_guard lock(leftovers()->mutex);
    holds_leftovers = true;
    for (const auto* save : leftovers()->savers) (*save)();
    // A compiler's own children become ours to wait for, so none still writes to a folder below.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (const pid_t child : leftovers()->children) stop_process(child);
    for (const std::string& path : leftovers()->paths) remove_tree(path);
    std::signal(caught_signal, SIG_DFL);
    std::raise(caught_signal);
    // The first process of a container outlives its own signals.
    _exit(128 + caught_signal);
  }).detach();
}

}  // namespace

bool detail::cleans_up_on_signals() { return watching_signals; }

std::unique_lock<std::mutex> detail::postpone_cleanup() {
  if (holds_leftovers) return {};
  while (caught_signal != 0) pause();
  return std::unique_lock(leftovers()->mutex);
}

absl::Status detail::uninterrupted(absl::FunctionRef<absl::Status()> work) {
  const auto lock = postpone_cleanup();
  const bool held = std::exchange(holds_leftovers, true);
  const absl::Cleanup restore = [held] { holds_leftovers = held; };
  return work();
}

detail::SaveOnSignal::SaveOnSignal(std::function<void()> save) : save_(std::move(save)) {
  const auto lock = postpone_cleanup();
  leftovers()->savers.insert(&save_);
}

detail::SaveOnSignal::~SaveOnSignal() {
  const auto lock = postpone_cleanup();
  leftovers()->savers.erase(&save_);
}

void clean_up_on_signals() {
  const auto lock = detail::postpone_cleanup();
  if (!watching_signals.exchange(true)) {
    sem_init(&signal_came, 0, 0);
    start_cleaner();
    // An interrupted program ends by its signal, even if `main` returns first.
    std::atexit([] { const auto last = detail::postpone_cleanup(); });
  }
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) continue;
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

absl::StatusOr<TemporaryPath> TemporaryPath::create(
    absl::FunctionRef<absl::StatusOr<std::string>()> make) {
  const auto lock = detail::postpone_cleanup();
  TILEPIPE_ASSIGN_OR_RETURN(std::string path, make());
  leftovers()->paths.insert(path);
  return TemporaryPath(std::move(path));
}

absl::StatusOr<TemporaryPath> TemporaryPath::scratch_folder() {
  return create([]() -> absl::StatusOr<std::string> {
    std::error_code error;
    std::string pattern = std::filesystem::temp_directory_path(error) / "tilepipe-XXXXXX";
    if (error || mkdtemp(pattern.data()) == nullptr) {
      return absl::FailedPreconditionError(
          "cannot make a temporary folder; set TMPDIR to one that can be written");
    }
    return std::filesystem::absolute(pattern, error).string();
  });
}

TemporaryPath::~TemporaryPath() {
  if (path_.empty()) return;
  const auto lock = detail::postpone_cleanup();
  if (leftovers()->paths.erase(path_) != 0) remove_tree(path_);
}

absl::StatusOr<ChildProcess> ChildProcess::create(absl::FunctionRef<absl::StatusOr<int>()> start) {
  const auto lock = detail::postpone_cleanup();
  TILEPIPE_ASSIGN_OR_RETURN(const pid_t id, start());
  leftovers()->children.insert(id);
  return ChildProcess(id);
}

int ChildProcess::wait() {
  if (id_ == 0) return 0;
  // It is reaped only under the lock, so that a listed id never becomes another process's.
  siginfo_t ended{};
  while (waitid(P_PID, id_, &ended, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
  }
  const auto lock = detail::postpone_cleanup();
  int status = 0;
  waitpid(id_, &status, WNOHANG);
  leftovers()->children.erase(std::exchange(id_, 0));
  return status;
}

int ChildProcess::stop() {
  if (id_ == 0) return 0;
  const auto lock = detail::postpone_cleanup();
  const pid_t id = std::exchange(id_, 0);
  return leftovers()->children.erase(id) != 0 ? stop_process(id) : 0;
}

}  // namespace tilepipe
