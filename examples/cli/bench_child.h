// A forked process that sends lines to its parent. A kernel's fault ends a process's use of the
// GPU, and a hang or a crash its life, so the benchmark keeps its results in one that runs nothing.
#pragma once

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <optional>
#include <poll.h>
#include <string>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_replace.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/cleanup.h>

namespace tilepipe::cli {

class Child {
 public:
  using Send = absl::FunctionRef<void(std::string line)>;

  explicit Child(absl::FunctionRef<absl::Status(Send)> work) {
    std::array<int, 2> ends{-1, -1};
    std::fflush(nullptr);
    absl::StatusOr<ChildProcess> started = ChildProcess::create([&]() -> absl::StatusOr<pid_t> {
      const pid_t id = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
      if (id == 0) serve(ends[1], work);
      if (id < 0) return absl::ResourceExhaustedError("cannot fork");
      return id;
    });
    if (started.ok()) process_.emplace(*std::move(started));
    close(ends[1]);
    pipe_ = ends[0];
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    end();
    close(pipe_);
  }

  // Passes on each line, and returns the work's status. The process is ended if it stays silent for
  // `seconds`, which gives kDeadlineExceeded.
  absl::Status listen(int seconds, absl::FunctionRef<void(const std::string&)> receive) {
    if (!process_) return absl::ResourceExhaustedError("cannot start a process");
    for (std::string text;;) {
      for (size_t size = 0; (size = text.find('\n')) != std::string::npos;
           text.erase(0, size + 1)) {
        if (text[0] != kEnd) {
          receive(text.substr(0, size));
          continue;
        }
        end();
        return {static_cast<absl::StatusCode>(text[1] - 'a'), text.substr(2, size - 2)};
      }
      pollfd wanted{pipe_, POLLIN, 0};
      const int ready = poll(&wanted, 1, 1000 * seconds);
      if (ready < 0 && errno == EINTR) continue;
      if (ready == 0) {
        end();
        return absl::DeadlineExceededError(absl::StrFormat("stopped after %d s", seconds));
      }
      std::array<char, 4096> bytes{};
      const ssize_t count = read(pipe_, bytes.data(), bytes.size());
      if (count <= 0) return absl::InternalError("the process died: " + end());
      text.append(bytes.data(), count);
    }
  }

 private:
  // Starts the last line, which has the status.
  static constexpr char kEnd = '\4';

  [[noreturn]] static void serve(int pipe, absl::FunctionRef<absl::Status(Send)> work) {
    // It is stopped by SIGTERM, whatever its parent does with that, and takes its compilers along.
    std::signal(SIGTERM, SIG_DFL);
    clean_up_on_signals();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    const auto send = [pipe](std::string line) {
      std::erase(line, '\n');
      line += '\n';
      if (write(pipe, line.data(), line.size()) != std::ssize(line)) _exit(1);
    };
    const absl::Status status = work(send);
    std::fflush(nullptr);
    send(absl::StrFormat("%c%c%s", kEnd, 'a' + static_cast<int>(status.code()),
                         absl::StrReplaceAll(status.message(), {{"\n", " "}})));
    _exit(0);
  }

  // Says how it ended.
  std::string end() {
    const int status = process_ ? process_->stop() : 0;
    return WIFSIGNALED(status) ? strsignal(WTERMSIG(status))
                               : absl::StrFormat("exit status %d", WEXITSTATUS(status));
  }

  std::optional<ChildProcess> process_;
  int pipe_ = -1;
};

}  // namespace tilepipe::cli
