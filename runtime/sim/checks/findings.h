// The reports of one launch. A launch goes on after a fault wherever it can, because the schedule
// decides which effect of a mistake shows first, and the report should name the cause under every
// seed.
#pragma once

#include <optional>
#include <string>
#include <tuple>

#include <tilepipe/runtime/diagnostics/report_list.h>
#include <tilepipe/runtime/sim/core/call_chain.h>
#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

inline Report::Line line_of(const Culprit& who, std::string text) {
  return {who.role,      who.block,       std::string(file_of(who.site)),
          who.site.line, std::move(text), std::nullopt,
          who.warp,      who.thread,      callers_of(who.site)};
}

// A tilepipe kernel gets only the likeliest cause. A foreign one runs on, and gets a list as well.
class Findings {
 public:
  Findings(bool foreign, std::span<const std::string> suppress);

  bool is_foreign() const { return foreign_; }
  // Whether a report that ranks as `kind` would replace the one held.
  bool outranks(ReportKind kind) const { return !best_ || kind < rank_; }
  // Whether such a report is worth wording.
  bool wants(ReportKind kind) const { return foreign_ || outranks(kind); }
  // The same for one that every access may repeat. It is true once for the same lines.
  bool wants(ReportKind kind, ReportLevel level, Site first, Site second = {});

  // For a foreign kernel with an `excuse`, the report as a warning that gives it.
  Report excused(Report report, const char* excuse) const;
  void add(Report report) {
    const ReportKind rank = report.kind;
    add(rank, std::move(report));
  }
  void add(ReportKind rank, Report&& report);
  // A launch that has not reached its end needs an error, even a suppressed one.
  void explain_early_end();

  // A read of unwritten memory may yet turn out to be a race with a later block.
  bool is_conclusive() const { return !foreign_ && best_ && rank_ != ReportKind::kUninitialized; }
  // An error.
  const std::optional<Report>& best() const { return best_; }
  const ReportList& all() const { return all_; }

 private:
  // docs/debugging.md has its readers break here.
  [[gnu::noinline]] void keep(ReportKind rank, Report&& report);

  bool foreign_;
  std::vector<Suppression> suppressions_;
  std::optional<Report> best_;
  ReportKind rank_ = ReportKind::kUninitialized;
  std::optional<Report> last_suppressed_;
  ReportList all_;
  absl::flat_hash_set<std::tuple<ReportKind, ReportLevel, const void*, int, const void*, int>>
      seen_;
};

}  // namespace tilepipe::sim
