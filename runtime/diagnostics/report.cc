#include <algorithm>
#include <array>

#include <absl/strings/cord.h>
#include <absl/strings/str_format.h>
#include <nlohmann/json.hpp>

#include <tilepipe/runtime/diagnostics/report.h>

namespace tilepipe {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kPayloadType = "tilepipe.Report";
constexpr int kReportVersion = 1;
constexpr std::array kKindNames{"missing-instruction",
                                "barrier-init",
                                "surplus-arrival",
                                "byte-count",
                                "phase-skipped",
                                "use-after-release",
                                "released-under-mma",
                                "reused-under-store",
                                "shared-race",
                                "cluster-race",
                                "global-race",
                                "tensor-memory-race",
                                "missing-proxy-fence",
                                "missing-tensor-fence",
                                "registers-in-flight",
                                "missing-mma-fence",
                                "divergent-collective",
                                "out-of-bounds",
                                "misaligned",
                                "budget",
                                "misuse",
                                "unsupported",
                                "early-exit",
                                "tensor-memory-leak",
                                "deadlock",
                                "endless-spin",
                                "uninitialized"};
static_assert(kKindNames.size() == static_cast<size_t>(ReportKind::kUninitialized) + 1);

Json json_of(const Report::Line& line) {
  Json json{{"role", line.role},     {"block", line.block}, {"warp", line.warp},
            {"thread", line.thread}, {"file", line.file},   {"line", line.line},
            {"text", line.text}};
  for (const Report::Caller& caller : line.callers)
    json["callers"].push_back({{"file", caller.file}, {"line", caller.line}});
  if (const auto& barrier = line.barrier) {
    json["barrier"] = {{"name", barrier->name},
                       {"stage", barrier->stage},
                       {"parity", barrier->parity},
                       {"arrivals", barrier->arrivals},
                       {"expected_arrivals", barrier->expected_arrivals},
                       {"bytes", barrier->bytes},
                       {"expected_bytes", barrier->expected_bytes},
                       {"supplier", barrier->supplier}};
  }
  return json;
}

Report::Line line_of(const Json& json) {
  Report::Line line{json.at("role"), json.at("block"), json.at("file"), json.at("line"),
                    json.at("text")};
  line.warp = json.at("warp");
  line.thread = json.at("thread");
  for (const Json& caller : json.value("callers", Json::array()))
    line.callers.push_back({caller.at("file"), caller.at("line")});
  if (json.contains("barrier")) {
    const Json& b = json.at("barrier");
    line.barrier = {b.at("name"),
                    b.at("stage"),
                    b.at("parity"),
                    b.at("arrivals"),
                    b.at("expected_arrivals"),
                    b.at("bytes"),
                    b.at("expected_bytes"),
                    b.at("supplier")};
  }
  return line;
}

// "'math' thread 37 (warp 1)"
std::string subject_of(const Report::Line& line) {
  const std::string role = line.role.empty() ? "" : "'" + line.role + "'";
  if (line.warp < 0) return role.empty() ? "a thread" : role;
  const std::string who = line.thread < 0
                              ? absl::StrFormat("warp %d", line.warp)
                              : absl::StrFormat("thread %d (warp %d)", line.thread, line.warp);
  return role.empty() ? who : role + " " + who;
}

}  // namespace

std::string name_of(ReportKind kind) { return kKindNames.at(static_cast<size_t>(kind)); }

std::optional<ReportKind> report_kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kKindNames, name);
  if (found == kKindNames.end()) return std::nullopt;
  return static_cast<ReportKind>(found - kKindNames.begin());
}

std::string Report::to_text() const {
  std::string text = absl::StrFormat("%s%s: %s", level == ReportLevel::kWarning ? "warning: " : "",
                                     name_of(kind), headline);
  for (const Line& line : lines) {
    absl::StrAppendFormat(&text, "\n  %s:%d: %s of block %d %s", line.file, line.line,
                          subject_of(line), line.block, line.text);
    for (const Caller& caller : line.callers) {
      absl::StrAppendFormat(&text, "%s%s:%d",
                            &caller == line.callers.data() ? "\n    called from " : ", ",
                            caller.file.substr(caller.file.rfind('/') + 1), caller.line);
    }
  }
  if (place) text += "\n  at " + place->text;
  if (!advice.empty()) text += "\n  " + advice;
  if (kernel.empty()) return text;  // It was refused before its launch.
  text += "\n  (kernel " + kernel + (seed ? absl::StrFormat(", seed %d)", *seed) : ")");
  return text;
}

std::string Report::to_json() const {
  Json json{{"version", kReportVersion}, {"kind", name_of(kind)}, {"headline", headline},
            {"advice", advice},          {"kernel", kernel},      {"lines", Json::array()}};
  json["level"] = level == ReportLevel::kWarning ? "warning" : "error";
  if (seed) json["seed"] = *seed;
  if (place) {
    json["place"] = {{"memory", place->memory}, {"address", place->address}, {"text", place->text},
                     {"member", place->member}, {"tile", place->tile},       {"row", place->row},
                     {"column", place->column}};
  }
  for (const Line& line : lines) json["lines"].push_back(json_of(line));
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

absl::Status Report::to_status() const {
  absl::Status status(kind == ReportKind::kUnsupported ? absl::StatusCode::kUnimplemented
                                                       : absl::StatusCode::kAborted,
                      to_text());
  // Clang 19 mangles the constructor from a string unlike the GCC that built Abseil.
  status.SetPayload(kPayloadType, absl::Cord(absl::string_view(to_json())));
  return status;
}

std::optional<Report> Report::from(const absl::Status& status) {
  const auto payload = status.GetPayload(kPayloadType);
  if (!payload) return std::nullopt;
  return from_json(std::string(*payload));
}

Report Report::from_json(std::string_view text) {
  const Json json = Json::parse(text);
  Report report{
      .kind = report_kind_named(json.at("kind").get<std::string>()).value_or(ReportKind::kMisuse),
      .headline = json.at("headline"),
      .lines = {},
      .advice = json.at("advice"),
      .kernel = json.at("kernel")};
  if (json.value("level", "") == "warning") report.level = ReportLevel::kWarning;
  if (json.contains("seed")) report.seed = json.at("seed").get<u64>();
  if (json.contains("place")) {
    const Json& p = json.at("place");
    report.place = {p.at("memory"), p.at("address"), p.at("text"),  p.at("member"),
                    p.at("tile"),   p.at("row"),     p.at("column")};
  }
  for (const Json& line : json.at("lines")) report.lines.push_back(line_of(line));
  return report;
}

}  // namespace tilepipe
