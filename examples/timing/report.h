// The benchmark's results: their rows, and what is made from them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace tilepipe::timing {

// "No shape under 0.98x"
inline constexpr double kLeastRatio = 0.98;

struct Row;

// A target for the geometric mean over many shapes, each against its fastest peer.
struct Goal {
  const char* name;
  double mean;
  size_t shapes;  // It is open until all that the device runs have a figure.
  // A row names one goal. Where these are set, this one takes such rows from the others.
  const char* suite = nullptr;
  const char* peer = nullptr;

  bool covers(const Row& row) const;
};

inline constexpr Goal kDenseGoal{"dense bf16", 1.03, 7};
inline constexpr Goal kBlockScaledGoal{"block-scaled fp8", 1.05, 11};
inline constexpr Goal kLargeFp8Goal{"fp8 at M = 4096, against cuBLASLt", 1.25, 5, "fp8",
                                    "cuBLASLt"};
inline constexpr Goal kDecodeGoal{"M up to 128", 1.15, 24};
inline constexpr Goal kSparseGoal{"2:4", 1.05, 10};
inline constexpr Goal kInvariantGoal{"batch-invariant", 1 / 1.05, 56};
// On Blackwell these take the place of all but the last, over the products that cuBLASLt has there.
inline constexpr double kBlackwellRatio = 1;
inline constexpr Goal kBlackwellGoal{"Blackwell", kBlackwellRatio, 31};
inline constexpr Goal kBlackwellDecodeGoal{"Blackwell, M up to 128", kBlackwellRatio, 24};

// What `Row::skipped` may hold: the device has no such op, or the peer has none.
inline constexpr const char* kSkippedOp = "op";
inline constexpr const char* kSkippedPeer = "peer";

// One of our figures beside one peer's: a time, or in the suite "counts" a count.
struct Row {
  std::string op = {};
  std::string shape = {};
  std::optional<double> us = {};  // None if ours failed.
  std::string peer = {};
  std::optional<double> peer_us = {};
  std::string suite = {};
  std::string variant = {};  // The options that ours ran with.
  std::optional<double> mib = {};
  std::optional<double> min_ratio = {};
  std::optional<double> max_us = {};
  std::optional<double> max_mib = {};
  std::string goal = {};
  std::string device = {};
  std::string measured = {};
  std::string note = {};
  // None if counting failed, or with a target, if its tool is missing.
  std::optional<double> count = {};
  std::optional<double> peer_count = {};
  std::optional<double> max_count_ratio = {};
  std::optional<double> min_count = {};
  std::optional<double> max_count = {};
  std::string skipped = {};  // The note says why.

  // The peer's time over ours.
  std::optional<double> ratio() const;
  // Our count over the peer's.
  std::optional<double> count_ratio() const;
  // "yes", "no", "unmeasured", "skipped" or "failed"; empty without a target.
  std::string met() const;
  bool simulated() const { return op.starts_with("sim "); }
  bool counted() const { return suite == "counts"; }
  // Its two times were not taken under the same load, so it decides nothing.
  bool informs() const { return measured.ends_with("another process"); }
  void add_note(const std::string& text);
};

// Empty for none.
std::string text_of(std::optional<double> number, int decimals = 3);
Row without_targets(Row row);

// Adds the rows of another file. Where both have one, that with the peer's time gives the figures
// and that with a target gives the targets. It refuses another card's.
absl::Status add_results(std::span<const Row> more, std::vector<Row>& rows);

// For each figure that another process took, adds a row with no target to every variant of its op
// and shape that lacks that figure.
void add_peers(std::span<const Row> peers, std::vector<Row>& rows);
// Those whose op and shape no row has.
std::vector<Row> unmatched_peers(std::span<const Row> peers, std::span<const Row> rows);

// The rows of one suite and variant that have a ratio to one peer.
struct Series {
  std::string name;
  std::string peer;
  std::vector<Row> rows;

  double geometric_mean() const;
};
std::vector<Series> series_of(std::span<const Row> rows);

std::string table_heading(bool counts = false);
std::string table_line(const Row& row);
// Each series' geometric mean and worst shape, each goal, and a count of the verdicts.
std::string summary(std::span<const Row> rows);

// Every ratio that a GPU gave, as SVG. It refuses rows that have none.
absl::StatusOr<std::string> chart(std::span<const Row> rows);

}  // namespace tilepipe::timing
