// `tilepipe bench`: runs the cases in other processes, and keeps their rows.
#include "bench.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <list>
#include <map>
#include <thread>

#include <absl/strings/str_split.h>

#include <tilepipe/runtime/io/file.h>

#include "../timing/problem.h"
#include "bench_child.h"
#include "bench_host.h"
#include "csv/results.h"
#include "outputs.h"
#include "workbench.h"

namespace tilepipe::cli {
namespace {

using timing::Case;
using timing::Row;

constexpr const char* kBlackwellSuite = "blackwell";  // "all" has it only on such a card.
// In the order of "all": the most wanted figures first, in case a run is cut short.
constexpr std::array kGpuSuites{
    "dense",   kBlackwellSuite, "middle", "fp8",    "decode",   "grouped", "experts", "quantize",
    "awkward", "host",          "fp4",    "sparse", "compress", "scatter", "tile",    "invariant"};
constexpr std::array kHostSuites{"compile", "sim", "counts"};
constexpr int kGpuTimeoutSeconds = 30;
constexpr int kHostTimeoutSeconds = 600;
constexpr int kMostHangsInASuite = 2;
constexpr unsigned kMostWarmers = 16;

// What a worker's line starts with.
constexpr char kCaseLine = 'C';
constexpr char kPeerLine = 'P';  // With the name of the peer that runs next, or none for ours.
constexpr char kRowLine = 'R';

struct Card {
  std::string name;
  std::string arch;
  bool simulated = false;
};

class Results {
 public:
  Results(const BenchFlags& flags, std::vector<Row> peers)
      : flags_(flags), peers_(std::move(peers)) {}

  // Takes all the rows of a case at once. The CSV is whole after each, should the run be killed.
  void add(std::vector<Row> rows) {
    add_peers(peers_, rows);
    for (const Row& row : rows) {
      if (rows_.empty() || rows_.back().suite != row.suite)
        absl::PrintF("\n%s\n%s", row.suite, timing::table_heading(row.counted()));
      absl::PrintF("%s", table_line(rows_.emplace_back(row)));
    }
    flush_text().IgnoreError();  // It comes again at the end.
    if (!flags_.csv.empty() && !is_written_directly(flags_.csv)) write_csv().IgnoreError();
  }

  absl::Status finish() const {
    absl::PrintF("\n%s", summary(rows_));
    if (!flags_.csv.empty()) TILEPIPE_RETURN_IF_ERROR(write_csv());
    for (const Row& peer : unmatched_peers(peers_, rows_)) {
      absl::FPrintF(stderr, "--peers: %s's row for '%s' at '%s' matches no op and shape above\n",
                    peer.peer, peer.op, peer.shape);
    }
    if (!flags_.chart.empty()) {
      const absl::StatusOr<std::string> svg = chart(rows_);
      TILEPIPE_RETURN_IF_ERROR(
          in_context("--chart", svg.ok() ? write_file(flags_.chart, *svg) : svg.status()));
    }
    const auto failed = std::ranges::find(rows_, "failed", &Row::met);
    if (failed == rows_.end() || !flags_.from.empty()) return absl::OkStatus();
    return absl::AbortedError(
        absl::StrFormat("%s %s failed: %s", failed->op, failed->shape, failed->note));
  }

 private:
  absl::Status write_csv() const {
    return in_context("--csv", write_file(flags_.csv, to_csv(rows_)));
  }

  const BenchFlags& flags_;
  std::vector<Row> peers_;
  std::vector<Row> rows_;
};

class Run {
 public:
  Run(const BenchFlags& flags, Card card, Results& results)
      : flags_(flags), card_(std::move(card)), results_(results) {}

  void all(const std::vector<std::string>& suites) {
    for (const std::string& suite : suites) {
      std::ranges::move(timing::product_cases(suite, flags_.small, card_.arch),
                        std::back_inserter(cases_));
      for (const auto source :
           {timing::expert_cases, timing::conversion_cases, timing::small_op_cases})
        std::ranges::move(source(suite, flags_.small), std::back_inserter(cases_));
    }
    if (!card_.simulated) warm_cache();
    if (std::ranges::count(suites, "sim") > 0)
      std::ranges::move(simulator_cases(flags_.device, flags_.small), std::back_inserter(cases_));
    while (next_ < cases_.size()) supervise();
    if (std::ranges::count(suites, "compile") > 0)
      keep(time_compiler(!card_.simulated, flags_.small, timeout()));
    if (std::ranges::count(suites, "counts") > 0)
      std::ranges::move(timing::count_cases(flags_.small), std::back_inserter(cases_));
    while (next_ < cases_.size()) supervise();
  }

 private:
  int timeout() const {
    if (flags_.timeout_seconds > 0) return flags_.timeout_seconds;
    const bool counting = next_ < cases_.size() && cases_[next_].row.counted();
    return card_.simulated || counting ? kHostTimeoutSeconds : kGpuTimeoutSeconds;
  }

  // In a worker: every `step`th case from `first` on, until one leaves the device unusable.
  absl::Status work(size_t first, size_t step, bool warming, Child::Send send) const {
    if (std::freopen("/dev/null", "w", stdout) == nullptr)
      return absl::InternalError("cannot open /dev/null");
    return on_device(flags_.device, [&](const Workbench& bench) -> absl::Status {
      TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, bench.device.create_stream());
      std::vector<Row> rows;
      timing::Session session(
          stream,
          {.report = [&](const Row& row) { rows.push_back(row); },
           .announce = [&](const timing::Entry& e) { send(kPeerLine + (e.ours ? "" : e.name)); },
           .batch_invariant = flags_.device.batch_invariant,
           .warming = warming,
           .failed =
               [&](const absl::Status& status) {
                 return warming ? status : deliver_report(flags_.device, status);
               }});
      for (size_t i = first; i < cases_.size(); i += step) {
        session.options.without_peers = i == first ? without_peers_ : "";
        const absl::Status status = cases_[i].run(session, cases_[i].row);
        if (const absl::Status alive = stream.synchronize(); !alive.ok()) return alive;
        if (!status.ok()) session.report(cases_[i].row, {status});
        for (const Row& row : std::exchange(rows, {})) send(kRowLine + to_csv(row));
        send({kCaseLine});
      }
      return absl::OkStatus();
    });
  }

  // Compiles the kernels side by side, by running each once. What fails here fails again later.
  void warm_cache() const {
    const size_t count = std::min<size_t>(
        std::min(std::thread::hardware_concurrency(), kMostWarmers), cases_.size());
    if (count < 2) return;
    absl::FPrintF(stderr, "compiling in %d processes\n", count);
    std::list<Child> children;
    for (size_t i = 0; i < count; ++i) {
      children.emplace_back([&](Child::Send /*send*/) {
        return work(i, count, true, [](const std::string& /*line*/) {});
      });
    }
    // They share one time limit.
    const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(2 * timeout());
    for (Child& child : children) {
      const auto left = (end - std::chrono::steady_clock::now()) / std::chrono::seconds(1);
      child.listen(std::max(static_cast<int>(left), 0), [](const std::string& /*line*/) {})
          .IgnoreError();
    }
  }

  // Runs one worker to its end. If that is early, the case that it was in is run again without
  // peers if one of them may be at fault, and otherwise has failed.
  void supervise() {
    std::string peer;
    std::vector<Row> rows;
    Child worker([&](Child::Send send) { return work(next_, 1, false, send); });
    const absl::Status status = worker.listen(timeout(), [&](const std::string& line) {
      if (line[0] == kPeerLine) peer = line.substr(1);
      if (line[0] == kRowLine) {
        const absl::StatusOr<Row> row = timing::row_from_csv(line.substr(1));
        rows.push_back(row.ok() ? *row : failure(row.status()));
      }
      if (line[0] != kCaseLine) return;
      peer.clear();
      end_case(std::exchange(rows, {}));
    });
    if (next_ == cases_.size()) return;
    if (!peer.empty() && without_peers_.empty()) {
      without_peers_ = absl::StrFormat("left out, since with %s: %s", peer, status.message());
      return;
    }
    const std::string suite = cases_[next_].row.suite;
    end_case({failure(status)});
    if (!absl::IsDeadlineExceeded(status) || ++hangs_[suite] < kMostHangsInASuite) return;
    while (next_ < cases_.size() && cases_[next_].row.suite == suite)
      end_case({failure(absl::CancelledError("not run, since this suite keeps hanging"))});
  }

  Row failure(const absl::Status& status) const {
    Row row = cases_[next_].row;
    row.add_note(std::string(status.message()));
    return row;
  }

  void end_case(std::vector<Row> rows) {
    keep(std::move(rows));
    without_peers_.clear();
    ++next_;
  }

  void keep(std::vector<Row> rows) {
    for (Row& row : rows) {
      if (card_.simulated && row.device.empty()) row.op.insert(0, "sim ");
      if (row.device.empty()) row.device = card_.name;
      if (row.measured.empty()) row.measured = "GPU time";
      // A simulator's time must never pass for a kernel's.
      if (row.simulated()) row.measured = "the simulator's time on the host; nothing of a GPU";
      if (row.skipped == timing::kSkippedOp) row.measured = "nothing";
      if (row.suite == "compile" || row.counted() || !(row.simulated() || flags_.small)) continue;
      // The targets are for a GPU, at the full sizes.
      row.min_ratio = row.max_us = row.max_mib = std::nullopt;
      row.goal.clear();
    }
    results_.add(std::move(rows));
  }

  const BenchFlags& flags_;
  Card card_;
  Results& results_;
  std::vector<Case> cases_;
  size_t next_ = 0;
  std::string without_peers_;  // For the next case.
  std::map<std::string, int> hangs_;
};

// Also prints which it is.
absl::StatusOr<Card> find_card(const DeviceFlags& flags) {
  Child child([&](Child::Send send) {
    return on_device(flags, [&](const Workbench& bench) {
      send(bench.device.info().arch + " " + bench.device.info().name);
      return absl::OkStatus();
    });
  });
  Card card;
  TILEPIPE_RETURN_IF_ERROR(child.listen(kHostTimeoutSeconds, [&](const std::string& line) {
    const size_t space = line.find(' ');
    const std::string name = line.substr(space + 1);
    card = {name, line.substr(0, space), name.starts_with("sim:") || name.starts_with("ptx:")};
  }));
  return card;
}

absl::StatusOr<std::vector<std::string>> suites_for(const BenchFlags& flags, const Card& card) {
  std::vector<std::string> asked = flags.suites;
  if (asked.empty()) asked.emplace_back(card.simulated && !flags.small ? "sim" : "all");
  std::vector<std::string> suites;
  for (const std::string& suite : asked) {
    if (card.simulated && !flags.small && std::ranges::count(kHostSuites, suite) == 0) {
      return bad_argument(
          "--suite %s needs a GPU; without one there are sim, compile, counts and --small", suite);
    }
    for (const std::string each : kGpuSuites) {
      if (suite == "all" && (each != kBlackwellSuite || timing::is_blackwell(card.arch)))
        suites.push_back(each);
    }
    // A build for the simulator alone has no compiler for a GPU to time.
    if (suite != "all" || !card.simulated) suites.push_back(suite == "all" ? "compile" : suite);
  }
  return suites;
}

template <class Parse>
absl::StatusOr<std::vector<Row>> read_rows(const char* flag, const std::string& path, Parse parse) {
  const absl::StatusOr<std::string> text = read_file(path);
  TILEPIPE_RETURN_IF_ERROR(in_context(flag, text.status()));
  absl::StatusOr<std::vector<Row>> rows = parse(*text);
  TILEPIPE_RETURN_IF_ERROR(in_context(absl::StrFormat("%s %s", flag, path), rows.status()));
  return rows;
}

// Whether a CSV of `rows` has every column and every time of this file.
bool has_all_of(const std::vector<Row>& rows, const std::string& path) {
  const std::string text = read_file(path).value_or("");
  const auto columns_of = [](const std::string& csv) -> std::vector<std::string> {
    return absl::StrSplit(csv.substr(0, csv.find('\n')), absl::ByAnyChar(",\"\r"),
                          absl::SkipEmpty());
  };
  const std::vector<std::string> written = columns_of(to_csv(std::span<const Row>()));
  const auto has_column = [&](const std::string& name) {
    return std::ranges::count(written, name) > 0;
  };
  const auto has_times = [&](const Row& old) {
    return std::ranges::any_of(rows, [&](const Row& row) {
      return row.op == old.op && row.shape == old.shape && (!old.us || row.us == old.us) &&
             (!old.peer_us || row.peer_us == old.peer_us);
    });
  };
  const absl::StatusOr<std::vector<Row>> given = timing::rows_from_csv(text);
  return given.ok() && std::ranges::all_of(columns_of(text), has_column) &&
         std::ranges::all_of(*given, has_times);
}

}  // namespace

std::vector<std::string> bench_suites() {
  std::vector<std::string> names{"all"};
  names.insert(names.end(), kGpuSuites.begin(), kGpuSuites.end());
  names.insert(names.end(), kHostSuites.begin(), kHostSuites.end());
  return names;
}

absl::Status run_bench(const BenchFlags& flags) {
  if (flags.device.debug || !flags.device.trace.empty() || !flags.device.profile.empty()) {
    return bad_argument(
        "--profile, --trace and --debug change what is timed; use them with matmul or demo");
  }
  std::vector<Row> peers;
  for (const std::string& path : flags.peers) {
    TILEPIPE_ASSIGN_OR_RETURN(const auto more, read_rows("--peers", path, timing::peers_from_csv));
    peers.insert(peers.end(), more.begin(), more.end());
  }
  std::vector<Row> rows;
  for (const std::string& path : flags.from) {
    TILEPIPE_ASSIGN_OR_RETURN(const auto more, read_rows("--from", path, timing::rows_from_csv));
    TILEPIPE_RETURN_IF_ERROR(in_context("--from " + path, add_results(more, rows)));
  }
  std::vector<InputFiles> inputs{{"--peers", flags.peers}};
  for (const std::string& path : flags.from)
    inputs.push_back({"--from", {path}, !same_file(path, flags.csv) || !has_all_of(rows, path)});
  TILEPIPE_RETURN_IF_ERROR(prepare_outputs(
      &flags.device, inputs,
      {{"--csv", flags.csv, ".csv", !flags.csv.empty()}, {"--chart", flags.chart, ".svg"}}));
  Results results(flags, std::move(peers));
  if (!flags.from.empty()) {
    results.add(std::move(rows));
    return results.finish();
  }
  TILEPIPE_ASSIGN_OR_RETURN(const Card card, find_card(flags.device));
  if (card.simulated && !flags.chart.empty())
    return bad_argument("--chart draws a GPU's figures; give a CSV of them with --from");
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<std::string> suites, suites_for(flags, card));
  Run(flags, card, results).all(suites);
  return results.finish();
}

}  // namespace tilepipe::cli
