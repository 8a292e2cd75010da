// Drafts, and what a signal leaves behind.
#include <csignal>
#include <fcntl.h>
#include <filesystem>
#include <sys/wait.h>
#include <unistd.h>

#include <tilepipe/runtime/io/cleanup.h>
#include <tilepipe/runtime/io/draft.h>
#include <tilepipe/runtime/io/file.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

struct Drafts {
  Drafts() {
    std::filesystem::remove_all(folder);
    std::filesystem::create_directories(folder);
  }
  i64 entries() const { return std::distance(std::filesystem::directory_iterator(folder), {}); }

  std::filesystem::path folder = scratch_folder() / "drafts";
  std::string target = folder / "target";
};

TEST_CASE_FIXTURE(Drafts, "a file's draft appears when it is published, or never") {
  REQUIRE_OK(write_file(target, "old"));
  REQUIRE_OK(must(Draft::file(target)).append("dropped"));
  CHECK_EQ(entries(), 1);
  Draft draft = must(Draft::file(target));
  REQUIRE_OK(draft.append("one "));
  Draft moved = std::move(draft);
  REQUIRE_OK(moved.append("two"));
  CHECK_EQ(must(read_file(moved.path())), "one two");
  CHECK_EQ(must(read_file(target)), "old");
  REQUIRE_OK(moved.publish());
  CHECK_REFUSED(moved.append("three"), "published already");
  CHECK_EQ(must(read_file(target)), "one two");
  CHECK_EQ(entries(), 1);

  Draft full = must(Draft::file("/dev/full"));
  CHECK_REFUSED(full.append("x"), "No space left");
  CHECK_REFUSED(full.publish(), "No space left");
}

TEST_CASE_FIXTURE(Drafts, "a folder's draft replaces only an empty folder") {
  std::filesystem::create_directory(target);
  {
    Draft first = must(Draft::folder(target + "/"));
    Draft second = must(Draft::folder(target));
    REQUIRE_OK(write_file(first.path() + "/part", "first"));
    REQUIRE_OK(write_file(second.path() + "/part", "second"));
    CHECK(std::filesystem::is_empty(target));
    REQUIRE_OK(first.publish());
    CHECK_REFUSED(second.publish(), "cannot write");
  }
  CHECK_EQ(must(read_file(target + "/part")), "first");
  CHECK_EQ(entries(), 1);
  CHECK_REFUSED(Draft::folder(target), "a new or an empty folder");
  CHECK_REFUSED(Draft::folder(target + "/part"), "a new or an empty folder");
  CHECK_REFUSED(Draft::folder(folder / "no" / "parent"), "No such file");
}

TEST_CASE_FIXTURE(Drafts, "a descriptor is written where it stands") {
  REQUIRE_OK(write_file(target, "kept "));
  const int appending = open(target.c_str(), O_WRONLY | O_APPEND);
  const int reading = open(target.c_str(), O_RDONLY);
  REQUIRE_OK(write_file("/dev/fd/" + std::to_string(appending), "added"));
  CHECK_REFUSED(write_file("/dev/fd/" + std::to_string(reading), "x"), "Bad file descriptor");
  close(appending);
  close(reading);
  CHECK_EQ(must(read_file(target)), "kept added");
}

// Runs `work` in a process that then gets the signal, and returns the one that ended it.
int ended_by(int number, absl::FunctionRef<void(absl::FunctionRef<void()>)> work) {
  const pid_t child = fork();
  if (child == 0) {
    std::signal(number, SIG_DFL);
    work([&] {
      std::raise(number);
      sleep(60);
    });
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

TEST_CASE_FIXTURE(Drafts, "a signal removes a process's own drafts, if it has asked for that") {
  const Draft of_parent = must(Draft::file(folder / "parent"));
  bool asks = true;
  const auto work = [&](absl::FunctionRef<void()> interrupt) {
    if (asks) clean_up_on_signals();
    const Draft file = must(Draft::file(folder / "file"));
    const Draft model = must(Draft::folder(target));
    REQUIRE_OK(write_file(model.path() + "/done", "x"));
    const Draft shard = must(Draft::file(model.path() + "/shard"));
    interrupt();
  };
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    CHECK_EQ(ended_by(number, work), number);
    CHECK_EQ(entries(), 1);
  }
  asks = false;
  CHECK_EQ(ended_by(SIGTERM, work), SIGTERM);
  CHECK_EQ(entries(), 3);

  const auto under_nohup = [](absl::FunctionRef<void()> interrupt) {
    std::signal(SIGHUP, SIG_IGN);
    clean_up_on_signals();
    std::raise(SIGHUP);
    interrupt();
  };
  CHECK_EQ(ended_by(SIGTERM, under_nohup), SIGTERM);
}

}  // namespace
}  // namespace tilepipe::testing
