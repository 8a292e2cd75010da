#include <algorithm>
#include <set>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include <tilepipe/runtime/diagnostics/report_list.h>

namespace tilepipe {
namespace {

constexpr int kReportListVersion = 1;

std::set<std::pair<std::string_view, int>> source_lines(const Report& report) {
  std::set<std::pair<std::string_view, int>> lines;
  for (const Report::Line& line : report.lines) {
    lines.emplace(line.file, line.line);
    for (const Report::Caller& caller : line.callers) lines.emplace(caller.file, caller.line);
  }
  return lines;
}

}  // namespace

void ReportList::add(Report report) {
  const auto rank = [](const Report& each) { return std::pair(each.level, each.kind); };
  const auto alike = std::ranges::equal_range(reports_, rank(report), {}, rank);
  const auto lines = source_lines(report);
  if (std::ranges::any_of(alike, [&](const Report& each) { return source_lines(each) == lines; }))
    return;
  const ReportLevel level = report.level;
  reports_.insert(alike.end(), std::move(report));
  if (count(level) <= kMaxReports) return;
  reports_.erase(std::ranges::upper_bound(reports_, level, {}, &Report::level) - 1);
  ++left_out_;
}

void ReportList::add(const ReportList& more) {
  for (const Report& report : more.reports_) add(report);
  left_out_ += more.left_out_;
}

size_t ReportList::count(ReportLevel level) const {
  return std::ranges::count(reports_, level, &Report::level);
}

std::string ReportList::to_text() const {
  if (reports_.empty()) return "";
  std::string text;
  for (const Report& report : reports_) text += report.to_text() + "\n";
  const auto counted = [&](ReportLevel level, const char* noun) {
    return absl::StrFormat("%d %s%s", count(level), noun, count(level) == 1 ? "" : "s");
  };
  text +=
      counted(ReportLevel::kError, "error") + " and " + counted(ReportLevel::kWarning, "warning");
  return text + (left_out_ == 0 ? "\n" : "; more are left out\n");
}

std::string ReportList::to_json() const {
  nlohmann::ordered_json json{{"version", kReportListVersion},
                              {"errors", count(ReportLevel::kError)},
                              {"warnings", count(ReportLevel::kWarning)},
                              {"left_out", left_out_},
                              {"reports", nlohmann::ordered_json::array()}};
  for (const Report& report : reports_)
    json["reports"].push_back(nlohmann::ordered_json::parse(report.to_json()));
  return json.dump(2);
}

absl::StatusOr<Suppression> Suppression::parse(std::string_view text) {
  const std::string whole(text);
  const std::vector<std::string> parts = absl::StrSplit(whole, ':');
  const std::optional<ReportKind> kind = report_kind_named(parts[0]);
  if (!kind)
    return absl::InvalidArgumentError(absl::StrFormat(
        "suppress has '%s'; '%s' is no kind of report, such as early-exit", whole, parts[0]));
  Suppression result{*kind, parts.size() > 1 ? parts[1] : ""};
  if (parts.size() > 3 || (parts.size() > 1 && result.file.empty()) ||
      (parts.size() == 3 && (!absl::SimpleAtoi(parts[2], &result.line) || result.line < 1)))
    return absl::InvalidArgumentError(
        absl::StrFormat("suppress has '%s'; it must be KIND, KIND:FILE or KIND:FILE:LINE", whole));
  return result;
}

bool Suppression::matches(const Report& report) const {
  const auto is_named = [&](const std::pair<std::string_view, int>& each) {
    return (each.first == file || each.first.ends_with("/" + file)) &&
           (line == 0 || each.second == line);
  };
  return report.kind == kind &&
         (file.empty() || std::ranges::any_of(source_lines(report), is_named));
}

}  // namespace tilepipe
