// The benchmark's results: their rows, the CSV that holds them, and what is made from them.
// docs/performance.md describes the columns.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace tilepipe::timing {

// "No shape under 0.98x"
inline constexpr double kLeastRatio = 0.98;

// A target for the geometric mean over many shapes, each against its fastest peer.
struct Goal {
  const char* name;
  double mean;
  size_t shapes;  // It is open until all have a figure.
};

inline constexpr Goal kDenseGoal{"dense bf16", 1.03, 7};
inline constexpr Goal kBlockScaledGoal{"block-scaled fp8", 1.05, 11};
inline constexpr Goal kDecodeGoal{"M up to 128", 1.15, 24};
inline constexpr Goal kSparseGoal{"2:4", 1.05, 10};
inline constexpr Goal kInvariantGoal{"batch-invariant", 1 / 1.05, 56};

// One of our figures beside one peer's.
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

  // The peer's time over ours.
  std::optional<double> ratio() const;
  // "yes", "no", "unmeasured" or "failed"; empty without a target.
  std::string met() const;
  bool simulated() const { return op.starts_with("sim "); }
  void add_note(const std::string& text);
};

// One line, with its newline.
std::string to_csv(const Row& row);
std::string to_csv(std::span<const Row> rows);
absl::StatusOr<Row> row_from_csv(const std::string& line);
absl::StatusOr<std::vector<Row>> rows_from_csv(const std::string& text);

// Figures that another process took: a CSV with the columns op, peer, shape and us.
absl::StatusOr<std::vector<Row>> peers_from_csv(const std::string& text);
// Gives each to the rows of its op and shape that lack it, or else adds rows for it.
void add_peers(std::span<const Row> peers, std::vector<Row>& rows);

// The rows of one suite and variant that have a ratio to one peer.
struct Series {
  std::string name;
  std::string peer;
  std::vector<Row> rows;

  double geometric_mean() const;
};
std::vector<Series> series_of(std::span<const Row> rows);

std::string table_heading();
std::string table_line(const Row& row);
// Each series' geometric mean and worst shape, each goal, and a count of the verdicts.
std::string summary(std::span<const Row> rows);

// Every ratio that a GPU gave, as SVG. It refuses rows that have none.
absl::StatusOr<std::string> chart(std::span<const Row> rows);

}  // namespace tilepipe::timing
