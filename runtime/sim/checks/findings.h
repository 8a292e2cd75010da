// The reports of one launch. A launch goes on after a fault wherever it can, because the schedule
// decides which effect of a mistake shows first, and the report should name the cause under every
// seed.
#pragma once

#include <optional>
#include <string>

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

inline Report::Line line_of(const Culprit& who, std::string text) {
  return {who.role,        who.block,    who.site.file, who.site.line,
          std::move(text), std::nullopt, who.warp,      who.thread};
}

class Findings {
 public:
  // Whether a report that ranks as `kind` would replace the one held.
  bool wants(ReportKind kind) const { return !best_ || kind < rank_; }
  void add(Report report) {
    const ReportKind rank = report.kind;
    add(rank, std::move(report));
  }
  void add(ReportKind rank, Report&& report) {
    if (wants(rank)) keep(rank, std::move(report));
  }

  // A read of unwritten memory may yet turn out to be a race with a later block.
  bool is_conclusive() const { return best_ && rank_ != ReportKind::kUninitialized; }
  const std::optional<Report>& best() const { return best_; }

 private:
  // docs/debugging.md has its readers break here.
  [[gnu::noinline]] void keep(ReportKind rank, Report&& report) {
    rank_ = rank;
    best_ = std::move(report);
  }

  std::optional<Report> best_;
  ReportKind rank_ = ReportKind::kUninitialized;
};

}  // namespace tilepipe::sim
