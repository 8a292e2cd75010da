// Files, folders and child processes that end with their owner. After `clean_up_on_signals` they
// also end with an interrupted program.
//
//   int main() {
//     clean_up_on_signals();
//     TILEPIPE_ASSIGN_OR_RETURN(const TemporaryPath folder, TemporaryPath::scratch_folder());
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace tilepipe {

// From now on SIGINT, SIGTERM and SIGHUP stop every `ChildProcess`, remove every `TemporaryPath`,
// and then end the program by that signal. The library's compilers, scratch folders and drafts are
// among those. A signal that is ignored, as under nohup, stays so. A forked process does the same
// for what it starts itself. Nothing else in the library handles a signal.
void clean_up_on_signals();

// A file or a folder that is removed, with all that it holds.
class TemporaryPath {
 public:
  // `make` creates it and returns its absolute path. No cleaning up comes in between.
  static absl::StatusOr<TemporaryPath> create(
      absl::FunctionRef<absl::StatusOr<std::string>()> make);
  // A new and private folder in TMPDIR.
  static absl::StatusOr<TemporaryPath> scratch_folder();

  TemporaryPath(TemporaryPath&& other) noexcept : path_(std::exchange(other.path_, "")) {}
  TemporaryPath& operator=(TemporaryPath other) noexcept {
    path_.swap(other.path_);
    return *this;
  }
  ~TemporaryPath();

  const std::string& path() const { return path_; }

 private:
  explicit TemporaryPath(std::string path) : path_(std::move(path)) {}

  std::string path_;
};

// A process that is stopped unless it was waited for.
class ChildProcess {
 public:
  // `start` forks or spawns, and returns the child's id. No cleaning up comes in between.
  static absl::StatusOr<ChildProcess> create(absl::FunctionRef<absl::StatusOr<int>()> start);

  ChildProcess(ChildProcess&& other) noexcept : id_(std::exchange(other.id_, 0)) {}
  ChildProcess& operator=(ChildProcess&&) = delete;
  ~ChildProcess() { stop(); }

  // Both return the status that `waitpid` gives, or 0 if there is none.
  int wait();
  // The leader of a process group is killed with its group. Any other process gets SIGTERM, and two
  // seconds to clean up.
  int stop();

 private:
  explicit ChildProcess(int id) : id_(id) {}

  int id_;
};

namespace detail {

bool cleans_up_on_signals();

// Cleaning up waits for this lock. Once a signal has come, the call never returns.
[[nodiscard]] std::unique_lock<std::mutex> postpone_cleanup();
// Holds that lock throughout `work`, which may itself ask for it.
absl::Status uninterrupted(absl::FunctionRef<absl::Status()> work);

// While it lives, cleaning up begins with `save`, on another thread. So any lock that `save` takes
// may be held around a `Draft` only inside `uninterrupted`.
class SaveOnSignal {
 public:
  explicit SaveOnSignal(std::function<void()> save);
  SaveOnSignal(const SaveOnSignal&) = delete;
  SaveOnSignal& operator=(const SaveOnSignal&) = delete;
  ~SaveOnSignal();

 private:
  std::function<void()> save_;
};

}  // namespace detail
}  // namespace tilepipe
