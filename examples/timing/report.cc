#include "report.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <ranges>
#include <set>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/status.h>

namespace tilepipe::timing {
namespace {

using Number = std::optional<double>;
using Cells = std::vector<std::string>;

constexpr std::array kGoals{kDenseGoal,  kBlockScaledGoal, kLargeFp8Goal,  kDecodeGoal,
                            kSparseGoal, kInvariantGoal,   kBlackwellGoal, kBlackwellDecodeGoal};

// A person may have typed either in another case.
bool same_benchmark(const Row& a, const Row& b) {
  return absl::EqualsIgnoreCase(a.op, b.op) && absl::EqualsIgnoreCase(a.shape, b.shape);
}

std::string with_variant(const std::string& name, const std::string& variant) {
  return variant.empty() ? name : absl::StrFormat("%s (%s)", name, variant);
}

std::string target_of(const Row& row) {
  Cells parts;
  if (row.min_ratio) parts.push_back(absl::StrFormat(">=%.3g", *row.min_ratio));
  if (row.max_us) parts.push_back(absl::StrFormat("<%.0fus", *row.max_us));
  if (row.max_count_ratio) parts.push_back(absl::StrFormat("<=%.3gx", *row.max_count_ratio));
  if (row.min_count) parts.push_back(absl::StrFormat(">=%.0f", *row.min_count));
  if (row.max_count) parts.push_back(absl::StrFormat("<=%.0f", *row.max_count));
  if (row.max_mib) parts.push_back(absl::StrFormat("<=%.0fMiB", *row.max_mib));
  return absl::StrJoin(parts, " ");
}

std::string table_cells(const std::array<std::string, 10>& c) {
  std::string line = absl::StrFormat("%-40s %-18s %11s  %-20s %11s %6s %4s  %-21s %-10s %s", c[0],
                                     c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9]);
  absl::StripTrailingAsciiWhitespace(&line);
  return line + "\n";
}

std::string goal_line(const Goal& goal, const std::string& variant, std::span<const Row> rows) {
  std::map<std::pair<std::string, std::string>, double> least;
  int missing = 0;
  size_t skipped = 0;
  for (const Row& row : rows) {
    if (!goal.covers(row) || row.variant != variant) continue;
    if (row.skipped == kSkippedOp) {
      ++skipped;
      continue;
    }
    missing += row.ratio() ? 0 : 1;
    if (!row.ratio()) continue;
    double& ratio = least.try_emplace({row.op, row.shape}, *row.ratio()).first->second;
    ratio = std::min(ratio, *row.ratio());
  }
  const std::string name = with_variant(goal.name, variant);
  if (least.empty()) return absl::StrFormat("goal %s: unmeasured\n", name);
  double log_sum = 0;
  for (const auto& [shape, ratio] : least) log_sum += std::log(ratio);
  const double mean = std::exp(log_sum / static_cast<double>(least.size()));
  if (missing == 0)
    missing = static_cast<int>(goal.shapes - std::min(least.size() + skipped, goal.shapes));
  const std::string verdict = missing > 0 ? absl::StrFormat("open, for want of %d figures", missing)
                              : mean >= goal.mean ? "met"
                                                  : "missed";
  return absl::StrFormat("goal %s: geometric mean %.3f of %d shapes; target %.3g: %s\n", name, mean,
                         least.size(), goal.mean, verdict);
}

std::string verdict_of_count(const Row& row) {
  const bool has_target = row.max_count_ratio || row.min_count || row.max_count;
  if (!row.count) return has_target ? "unmeasured" : "failed";
  if (!has_target) return "";
  const auto exceeds = [](Number value, Number most) { return value && most && *value > *most; };
  if (exceeds(row.count_ratio(), row.max_count_ratio) || exceeds(row.min_count, row.count) ||
      exceeds(row.count, row.max_count) || exceeds(row.mib, row.max_mib)) {
    return "no";
  }
  return row.max_count_ratio && !row.peer_count ? "unmeasured" : "yes";
}

}  // namespace

std::string text_of(Number number, int decimals) {
  return number ? absl::StrFormat("%.*f", decimals, *number) : "";
}

Row without_targets(Row row) {
  row.min_ratio = row.max_us = row.max_mib = std::nullopt;
  row.goal.clear();
  return row;
}

bool Goal::covers(const Row& row) const {
  if (suite == nullptr) return row.goal == name;
  return !row.goal.empty() && row.suite == suite && row.peer == peer;
}

Number Row::ratio() const { return us && peer_us ? Number(*peer_us / *us) : std::nullopt; }

Number Row::count_ratio() const {
  return count && peer_count ? Number(*count / *peer_count) : std::nullopt;
}

std::string Row::met() const {
  if (counted()) return verdict_of_count(*this);
  if (!us) return skipped == kSkippedOp ? "skipped" : "failed";
  if ((min_ratio && ratio() && *ratio() < *min_ratio) || (max_us && *us >= *max_us) ||
      (max_mib && mib && *mib > *max_mib)) {
    return "no";
  }
  if (skipped == kSkippedPeer && !peer_us) return "skipped";
  if (!min_ratio && !max_us && !max_mib) return "";
  return (min_ratio && !ratio()) || (max_mib && !mib) ? "unmeasured" : "yes";
}

void Row::add_note(const std::string& text) {
  if (!text.empty()) note += (note.empty() ? "" : "; ") + text;
}

absl::Status add_results(std::span<const Row> more, std::vector<Row>& rows) {
  const auto key = [](const Row& row) {
    return std::tuple(row.op, row.shape, row.variant, row.peer, row.informs());
  };
  const auto of_a_card = [](const Row& row) { return row.measured.starts_with("GPU time"); };
  const auto earlier = std::ssize(rows);
  for (const Row& row : more) {
    const auto end = rows.begin() + earlier;
    const auto card = std::find_if(rows.begin(), end, of_a_card);
    if (card != end && of_a_card(row) && card->device != row.device) {
      return bad_argument("its times are of '%s', and the earlier ones of '%s'; give one card's",
                          row.device, card->device);
    }
    const auto same = std::ranges::find(rows.begin(), end, key(row), key);
    if (same == end) {
      rows.push_back(row);
      continue;
    }
    // A failure of ours is never hidden.
    const bool takes_later =
        same->us && (!row.us || (!same->peer_us && (row.peer_us || same->min_ratio)));
    const Row& figures = takes_later ? row : *same;
    Row both = same->min_ratio ? *same : row;
    both.us = figures.us;
    both.peer_us = figures.peer_us;
    both.measured = figures.measured;
    both.note = figures.note;
    both.skipped = figures.skipped;
    *same = both;
  }
  return absl::OkStatus();
}

void add_peers(std::span<const Row> peers, std::vector<Row>& rows) {
  for (const Row& peer : peers) {
    // Each variant's last row, and whether one of its rows has this peer's time.
    std::map<std::string, std::pair<size_t, bool>> variants;
    for (size_t i = 0; i < rows.size(); ++i) {
      const Row& row = rows[i];
      if (!same_benchmark(row, peer) || !row.us || row.simulated()) continue;
      auto& [last, known] = variants[row.variant];
      last = i;
      known |= absl::EqualsIgnoreCase(row.peer, peer.peer) && row.peer_us;
    }
    std::map<size_t, Row, std::greater<>> added;
    for (const auto& [last, known] : std::views::values(variants)) {
      if (known) continue;
      Row& row = added[last] = without_targets(rows[last]);
      row.peer = peer.peer;
      row.peer_us = peer.us;
      row.note.clear();
      row.skipped.clear();
      row.measured = "GPU time; the peer's is from another process";
    }
    for (const auto& [last, row] : added) rows.insert(rows.begin() + last + 1, row);
  }
}

std::vector<Row> unmatched_peers(std::span<const Row> peers, std::span<const Row> rows) {
  std::vector<Row> unmatched;
  for (const Row& peer : peers) {
    if (std::ranges::none_of(rows, [&](const Row& row) { return same_benchmark(row, peer); }))
      unmatched.push_back(peer);
  }
  return unmatched;
}

double Series::geometric_mean() const {
  double log_sum = 0;
  for (const Row& row : rows) log_sum += std::log(*row.ratio());
  return std::exp(log_sum / static_cast<double>(rows.size()));
}

std::vector<Series> series_of(std::span<const Row> rows) {
  std::vector<Series> all;
  for (const Row& row : rows) {
    if (!row.ratio() || row.simulated()) continue;
    const std::string name = with_variant(row.suite, row.variant);
    auto series = std::ranges::find_if(all, [&](const Series& each) {
      return each.name == name && each.peer == row.peer && each.rows[0].informs() == row.informs();
    });
    if (series == all.end()) series = all.insert(series, {name, row.peer, {}});
    series->rows.push_back(row);
  }
  return all;
}

std::string table_heading(bool counts) {
  return table_cells({"op", "shape", counts ? "count" : "us", "peer",
                      counts ? "peer_count" : "peer_us", counts ? "factor" : "ratio", "MiB",
                      "target", "met", ""});
}

std::string table_line(const Row& row) {
  if (row.counted()) {
    return table_cells({with_variant(row.op, row.variant), row.shape, text_of(row.count, 0),
                        row.peer, text_of(row.peer_count, 0), text_of(row.count_ratio(), 2),
                        text_of(row.mib, 0), target_of(row), row.met(), row.note});
  }
  return table_cells({with_variant(row.op, row.variant), row.shape, text_of(row.us, 2), row.peer,
                      text_of(row.peer_us, 2), text_of(row.ratio()), text_of(row.mib, 0),
                      target_of(row), row.met(), row.note});
}

std::string summary(std::span<const Row> rows) {
  std::string text;
  for (const Series& series : series_of(rows)) {
    const Row& worst = *std::ranges::min_element(series.rows, {}, &Row::ratio);
    absl::StrAppendFormat(&text, "%s against %s%s: geometric mean %.3f; worst %.3f, at %s %s\n",
                          series.name, series.peer, worst.informs() ? " in another process" : "",
                          series.geometric_mean(), *worst.ratio(), worst.op, worst.shape);
  }
  for (const Goal& goal : kGoals) {
    std::set<std::string> variants;
    for (const Row& row : rows) {
      if (goal.covers(row)) variants.insert(row.variant);
    }
    for (const std::string& variant : variants) text += goal_line(goal, variant, rows);
  }
  const auto count = [&](const char* verdict) {
    return std::ranges::count(rows, verdict, &Row::met);
  };
  const auto skipped = count("skipped");
  return absl::StrFormat("%srows: %d; targets met: %d, missed: %d, unmeasured: %d; failed: %d%s\n",
                         text, rows.size(), count("yes"), count("no"), count("unmeasured"),
                         count("failed"),
                         skipped > 0 ? absl::StrFormat("; skipped: %d", skipped) : "");
}

}  // namespace tilepipe::timing
