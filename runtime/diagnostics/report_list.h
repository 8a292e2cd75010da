// All that the simulator has found in foreign kernels, and how to silence some of it.
//
//   const ReportList found = device.take_reports();
//   std::cerr << found.to_text();
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/diagnostics/report.h>

namespace tilepipe {

// One report for each kind and set of source lines, however many threads and launches meet it.
class ReportList {
 public:
  static constexpr size_t kMaxReports = 256;  // Of each level. Further ones are only counted.

  void add(Report report);
  void add(const ReportList& more);

  // Errors first, and of those first the kinds that tend to cause the others.
  std::span<const Report> reports() const { return reports_; }
  size_t count(ReportLevel level) const;
  size_t left_out() const { return left_out_; }

  // Each report and then the totals, or nothing if there is none.
  std::string to_text() const;
  // An object of `version`, `errors`, `warnings`, `left_out` and `reports`.
  std::string to_json() const;

 private:
  std::vector<Report> reports_;
  size_t left_out_ = 0;
};

// Matches the reports of a kind that name a line, also as a caller.
struct Suppression {
  ReportKind kind = ReportKind::kMisuse;
  std::string file;  // The end of a path, in whole names. Empty is any.
  int line = 0;      // 0 is any.

  // "KIND", "KIND:FILE" or "KIND:FILE:LINE"
  static absl::StatusOr<Suppression> parse(std::string_view text);
  bool matches(const Report& report) const;
};

}  // namespace tilepipe
