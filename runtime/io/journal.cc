// A line of JSON for the settings, and one for each addition.
#include <algorithm>
#include <cerrno>
#include <fcntl.h>
#include <fstream>
#include <iterator>
#include <system_error>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include <tilepipe/runtime/io/journal.h>

namespace tilepipe {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeviceOptions, trace, sms, seed, checks, host_threads, profile,
                                   suppress, loop_limit)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Journal::Settings, device, options)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timeline::Span, block, warp, role, activity, name, supplier,
                                   begin, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timeline::BankUse, file, line, accesses, conflicts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timeline, kernel, logical_time, cycles_per_us, truncated, spans,
                                   bank_use)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile::Counts, warp_instructions, mma_instructions, mma_flops,
                                   tma_load_bytes, tma_store_bytes, global_sectors, global_bytes,
                                   shared_accesses, bank_conflicts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile::Line, file, line, counts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile::Opcode, name, file, line, warp_instructions, executed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile::Role, name, counts, lines, opcodes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile, kernel, blocks, threads, roles)

namespace {

absl::Status journal_error(const char* verb, const std::string& path, const std::string& reason) {
  return absl::FailedPreconditionError("cannot " + std::string(verb) + " the journal '" + path +
                                       "': " + reason);
}

// In one write, so that the lines of two processes cannot mix. The file is opened each time, since
// a program may close any descriptor.
absl::Status append_line(const std::string& path, int flags, const nlohmann::json& json) {
  const std::string line =
      json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC | flags, 0600);
  errno = file < 0 ? errno : ENOSPC;  // Which a short write does not set.
  const bool whole = file >= 0 && write(file, line.data(), line.size()) == std::ssize(line);
  const int error = errno;
  if (file >= 0) close(file);
  return whole ? absl::OkStatus()
               : journal_error("write", path, std::generic_category().message(error));
}

void add_sentences(const nlohmann::json& more, std::vector<std::string>& sentences) {
  for (const nlohmann::json& each : more) {
    std::string sentence = each.get<std::string>();
    if (std::ranges::count(sentences, sentence) == 0) sentences.push_back(std::move(sentence));
  }
}

void add_line(const nlohmann::json& line, Journal::Events& all) {
  all.launches += line.at("launches").get<i64>();
  for (const nlohmann::json& each : line.at("reports"))
    all.reports.add(Report::from_json(each.get<std::string>()));
  for (const nlohmann::json& each : line.at("timelines"))
    all.timelines.push_back(each.get<Timeline>());
  for (const nlohmann::json& each : line.at("profiles"))
    all.profiles.push_back(each.get<Profile>());
  add_sentences(line.at("failed_calls"), all.failed_calls);
  add_sentences(line.at("unserved"), all.unserved);
}

}  // namespace

absl::Status Journal::begin(const Settings& settings) const {
  return append_line(path_, O_CREAT | O_TRUNC, settings);
}

absl::StatusOr<Journal::Settings> Journal::settings() const {
  std::ifstream file(path_);
  std::string line;
  if (!std::getline(file, line)) return journal_error("read", path_, "it is gone, or empty");
  try {
    return nlohmann::json::parse(line).get<Settings>();
  } catch (const nlohmann::json::exception& error) {
    return journal_error("read", path_, error.what());
  }
}

absl::Status Journal::add(const Events& events) const {
  std::vector<std::string> reports;
  std::ranges::transform(events.reports.reports(), std::back_inserter(reports), &Report::to_json);
  return append_line(path_, 0,
                     {{"launches", events.launches},
                      {"reports", reports},
                      {"timelines", events.timelines},
                      {"profiles", events.profiles},
                      {"failed_calls", events.failed_calls},
                      {"unserved", events.unserved}});
}

absl::StatusOr<Journal::Events> Journal::events() const {
  std::ifstream file(path_);
  std::string line;
  if (!std::getline(file, line)) return journal_error("read", path_, "it is gone, or empty");
  Events all;
  try {
    while (std::getline(file, line)) add_line(nlohmann::json::parse(line), all);
  } catch (const nlohmann::json::exception&) {
    all.unserved.emplace_back("some findings were lost, as when TMPDIR is full");
  }
  return all;
}

}  // namespace tilepipe
