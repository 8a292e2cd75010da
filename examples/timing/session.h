// The benchmark's suites, as lists of cases, and the session that a case times its work in.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "race.h"
#include "report.h"

namespace tilepipe::timing {

class Session;

// What is set up once, and gives one row or a few.
struct Case {
  Row row;  // Its suite, op, shape and goal.
  std::function<absl::Status(Session&, const Row&)> run;
};

// Each gives nothing for a suite that is not its own. `small` is a size that a simulator runs in
// moments.
std::vector<Case> product_cases(const std::string& suite, bool small,
                                const std::string& arch = "sm_90a");
std::vector<Case> conversion_cases(const std::string& suite, bool small);
std::vector<Case> expert_cases(const std::string& suite, bool small);
std::vector<Case> small_op_cases(const std::string& suite, bool small);
// The suite "counts". Its cases open devices of their own, and `small` keeps a few quick ones.
std::vector<Case> count_cases(bool small);

struct SessionOptions {
  std::function<void(const Row&)> report;
  Announce announce = [](const Entry& /*entry*/) {};
  bool batch_invariant = false;
  // Only run each of our kernels once, so that it is in the cache.
  bool warming = false;
  // If set, why no peer may run.
  std::string without_peers = {};
  // Sees each failure before it becomes a row's note, and may reword it.
  std::function<absl::Status(const absl::Status&)> failed = std::identity();
};

class Session {
 public:
  Session(Stream on, SessionOptions given) : stream(std::move(on)), options(std::move(given)) {}

  const Stream stream;
  SessionOptions options;

  const DeviceContext& device() const { return stream.device(); }
  // Whether its figures mean anything for a GPU.
  bool real() const { return !device().info().simulated && !options.warming; }
  // How many copies of operands of this size keep a launch's inputs out of L2.
  size_t copies_of(i64 bytes) const;

  // Why that entry is not to run, if it is not.
  absl::Status admit(const Entry& entry) const;
  std::vector<Time> time(std::vector<Entry> entries, size_t copies, Timing timing = {}) const;
  // How long the card's fastest copy takes to move so many bytes, half read and half written.
  Time time_to_move(i64 bytes);

  // `row` names the peer, if it has one.
  void report(Row row, const Time& ours, const Time& peer = {}) const;
  // For an op that the device lacks.
  void skip(Row row, const std::string& reason) const;

 private:
  absl::StatusOr<double> measure_copy() const;

  std::optional<absl::StatusOr<double>> us_per_byte_;
};

// For a peer that runs only in Python.
inline Time time_from_file() {
  return {absl::NotFoundError("python/benchmarks times it; give that CSV to --from too")};
}

}  // namespace tilepipe::timing
