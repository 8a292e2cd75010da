// Errors and warnings, their list, and their suppression.
#include "harness.h"

namespace tilepipe::testing {
namespace {

const PtxLaunch kCrowd{.grid = {3}, .block = {64}};

TEST_CASE("a launch lists each finding once, errors first") {
  const Foreign run = run_foreign("three_findings", kCrowd);
  check_found(run, "error shared-race, error global-race, warning shared-race", {"differs"});
  CHECK_REFUSED(run.status, "shared-race");
  CHECK(run.found.to_text().ends_with("2 errors and 1 warning\n"));
  CHECK_NE(run.found.to_json().find(R"("level": "warning")"), std::string::npos);
}

TEST_CASE("copies of one word to one place are a warning, and of several an error") {
  for (u64 seed = 0; seed < 4; ++seed) {
    check_found(run_foreign("shared_fetch", {.block = {32}}, 0, {.seed = seed}),
                "warning shared-race");
    check_found(run_foreign("shared_fetch", {.block = {32}}, 1, {.seed = seed}),
                "error shared-race");
  }
}

TEST_CASE("findings are suppressed by kind, file and line") {
  const auto with = [](std::vector<std::string> suppress) {
    return run_foreign("three_findings", kCrowd, 0, {.suppress = std::move(suppress)});
  };
  const std::string line =
      "shared-race:foreign/kernels.cu:" + std::to_string(marked_line("differs"));
  check_found(with({line}), "error global-race, warning shared-race", {"global"});
  check_found(with({line, "global-race"}), "warning shared-race", {"same"});
  check_found(with({"shared-race:kernels.cu", "global-race:nels.cu"}), "error global-race");
  for (const auto& [bad, why] : {std::pair{"race", "'race' is no kind of report"},
                                 {"misuse:a.cu:x", "it must be KIND, KIND:FILE or KIND:FILE:LINE"},
                                 {"misuse:", "it must be KIND"}})
    CHECK_REFUSED(DeviceContext::open("ptx:sm90", {.suppress = {bad}}), why);
}

TEST_CASE("what ends a launch cannot be suppressed, and a wild address reaches nothing") {
  for (const int far : {1, -1, 1 << 30}) {
    const Foreign run = run_foreign("wild", {}, far, {.suppress = {"out-of-bounds"}});
    check_found(run, "error out-of-bounds");
    CHECK_REFUSED(run.status, "cannot be suppressed");
  }
}

TEST_CASE("an endless loop ends in a report") {
  check_found(run_foreign("endless", kCrowd), "error endless-spin", {"loops"});
  CHECK_REFUSED(run_foreign("recursion", {}, 10, {.loop_limit = 20}).status, "loop_limit");
}

TEST_CASE("a proxy fence may be the reader's, and what libraries leave out is a warning") {
  const Foreign run = run_foreign("stores_in_bulk", {.block = {64}});
  check_found(run, "");
  CHECK_EQ(run.out[63], 63);
  check_found(run_foreign("stores_in_bulk", {.block = {64}}, 1), "error missing-proxy-fence",
              {"fills"});
  check_found(run_foreign("stores_in_bulk", {.block = {64}}, 2), "warning early-exit");
  check_found(run_foreign("stores_in_bulk", {.block = {64}}, 3), "warning global-race");
}

TEST_CASE("a relaxed cluster barrier is a warning, none an error, and a fenced one right") {
  const PtxLaunch shape{.grid = {2}, .cluster = {2}};
  for (u64 seed = 0; seed < 4; ++seed) {
    check_found(run_foreign("relaxed_end", shape, 0, {.seed = seed}), "warning early-exit",
                {"visits"});
    check_found(run_foreign("relaxed_end", shape, 1, {.seed = seed}), "error early-exit",
                {"visits"});
    check_found(run_foreign("relaxed_end", shape, 2, {.seed = seed}), "");
  }
}

TEST_CASE("a barrier's initialisation may lack its fence, but not the cluster's sync") {
  const PtxLaunch shape{.grid = {2}, .cluster = {2}};
  check_found(run_foreign("remote_arrival", shape), "");
  check_found(run_foreign("remote_arrival", shape, 1), "warning barrier-init");
  check_found(run_foreign("remote_arrival", shape, 2), "error barrier-init");
}

TEST_CASE("one thread may release a stage for its warp, or after a wgmma for its warpgroup") {
  const PtxLaunch shape{.block = {160}};
  check_found(run_foreign("lane_releases", shape), "");
  check_found(run_foreign("lane_releases", shape, 1), "warning shared-race");
  CHECK_REFUSED(run_foreign("lane_releases", shape, 2).status, "shared-race");
  check_found(run_foreign("thread_releases", shape), "");
  CHECK_REFUSED(run_foreign("thread_releases", shape, 1).status, "phase-skipped");
}

TEST_CASE("a try for a copy can fail, until the thread has seen it land") {
  const Foreign run = run_foreign("tries_once", {});
  check_found(run, "");
  CHECK_GT(run.out[0], 0);
  CHECK_EQ(run.out[1], 0);
}

TEST_CASE("a grid's sync orders its blocks, and needs a cooperative launch") {
  const PtxLaunch shape{.grid = {5}, .block = {64}, .cooperative = true};
  const Foreign run = run_foreign("grid_sync", shape);
  check_found(run, "");
  CHECK_EQ(run.out[100], 11);
  CHECK_EQ(run.out[104], 10);
  CHECK_REFUSED(run_foreign("grid_sync", shape, 1).status, "global-race");
  CHECK_REFUSED(run_foreign("grid_sync", {.grid = {5}, .block = {64}}).status, "trap");
}

TEST_CASE("a list keeps a limited number of each level, and the likeliest causes") {
  ReportList list;
  for (int line = 1; line <= 300; ++line) {
    for (const ReportLevel level : {ReportLevel::kWarning, ReportLevel::kError}) {
      list.add({.kind = line == 300 ? ReportKind::kByteCount : ReportKind::kSharedRace,
                .headline = "",
                .lines = {{"", 0, "a.cu", line, ""}},
                .level = level});
    }
  }
  CHECK_EQ(list.count(ReportLevel::kError), ReportList::kMaxReports);
  CHECK_EQ(list.left_out(), 2 * (300 - ReportList::kMaxReports));
  CHECK_EQ(list.reports()[0].kind, ReportKind::kByteCount);
}

}  // namespace
}  // namespace tilepipe::testing
