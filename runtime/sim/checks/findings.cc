#include <algorithm>

#include <tilepipe/runtime/sim/checks/findings.h>

namespace tilepipe::sim {

Findings::Findings(bool foreign, std::span<const std::string> suppress) : foreign_(foreign) {
  if (!foreign) return;
  for (const std::string& each : suppress) {
    if (absl::StatusOr<Suppression> parsed = Suppression::parse(each); parsed.ok())
      suppressions_.push_back(*std::move(parsed));
  }
}

bool Findings::wants(ReportKind kind, ReportLevel level, Site first, Site second) {
  return foreign_
             ? seen_.emplace(kind, level, first.file, first.line, second.file, second.line).second
             : outranks(kind);
}

Report Findings::excused(Report report, const char* excuse) const {
  if (!foreign_ || excuse == nullptr) return report;
  report.level = ReportLevel::kWarning;
  report.advice = excuse;
  return report;
}

void Findings::add(ReportKind rank, Report&& report) {
  const bool is_error = report.level == ReportLevel::kError;
  if (std::ranges::any_of(suppressions_,
                          [&](const Suppression& each) { return each.matches(report); })) {
    if (is_error) last_suppressed_ = std::move(report);
    return;
  }
  if (foreign_) all_.add(report);
  if (is_error && outranks(rank)) keep(rank, std::move(report));
}

void Findings::keep(ReportKind rank, Report&& report) {
  rank_ = rank;
  best_ = std::move(report);
}

void Findings::explain_early_end() {
  if (best_ || !last_suppressed_) return;
  best_ = last_suppressed_;
  best_->advice = "It ends the launch, and so cannot be suppressed. " + best_->advice;
  all_.add(*best_);
}

}  // namespace tilepipe::sim
