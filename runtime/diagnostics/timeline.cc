#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>

#include <absl/strings/str_format.h>
#include <nlohmann/json.hpp>

#include <tilepipe/runtime/diagnostics/timeline.h>

namespace tilepipe {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kActivityNames{"waits", "copies", "MMAs"};

u64 length_of(const Timeline& timeline) {
  u64 length = 1;
  for (const Timeline::Span& span : timeline.spans) length = std::max(length, span.end);
  return length;
}

Json name_event(const char* what, int process, int thread, const std::string& name) {
  return {
      {"ph", "M"}, {"name", what}, {"pid", process}, {"tid", thread}, {"args", {{"name", name}}}};
}

// A process to each block and a thread to each track. Copies overlap without nesting, which only
// asynchronous events may do.
void append_launch(const Timeline& timeline, int first_process, double start_us, Json& events) {
  std::set<int> blocks;
  std::set<std::pair<int, int>> tracks;
  // A warp's first waits come before it has a role.
  std::map<std::pair<int, int>, std::string> last_role;
  for (const Timeline::Span& span : timeline.spans) last_role[{span.block, span.warp}] = span.role;
  for (const Timeline::Span& span : timeline.spans) {
    const int process = first_process + span.block;
    const auto activity = static_cast<size_t>(span.activity);
    const int thread = 1 + span.warp * 3 + static_cast<int>(activity);
    const std::string track = absl::StrFormat("%s (warp %d) %s", last_role[{span.block, span.warp}],
                                              span.warp, kActivityNames.at(activity));
    if (blocks.insert(process).second) {
      events.push_back(name_event("process_name", process, 0,
                                  absl::StrFormat("block %d of %s", span.block, timeline.kernel)));
    }
    const double begin = start_us + static_cast<double>(span.begin) / timeline.cycles_per_us;
    const double duration = static_cast<double>(span.end - span.begin) / timeline.cycles_per_us;
    Json event{{"name", span.name},
               {"cat", kActivityNames.at(activity)},
               {"pid", process},
               {"tid", thread},
               {"ts", begin}};
    if (span.activity == Timeline::Activity::kCopy) {
      event.update({{"ph", "b"},
                    {"name", track},
                    {"id2", {{"local", events.size()}}},
                    {"args", {{"copy", span.name}}}});
      events.push_back(event);
      event.update({{"ph", "e"}, {"ts", begin + duration}});
    } else {
      if (tracks.emplace(process, thread).second)
        events.push_back(name_event("thread_name", process, thread, track));
      event.update({{"ph", "X"}, {"dur", duration}});
      if (!span.supplier.empty()) event["args"] = {{"for", span.supplier}};
    }
    events.push_back(std::move(event));
  }
}

}  // namespace

std::vector<Timeline::Starvation> Timeline::starvation() const {
  std::map<std::string, std::set<std::pair<int, int>>> warps;
  std::map<int, u64> block_length;
  std::map<std::pair<std::string, std::string>, u64> waited;
  for (const Span& span : spans) {
    warps[span.role].emplace(span.block, span.warp);
    block_length[span.block] = std::max(block_length[span.block], span.end);
    if (span.activity == Activity::kWait)
      waited[{span.role, span.supplier}] += span.end - span.begin;
  }
  std::vector<Starvation> result;
  for (const auto& [pair, cycles] : waited) {
    u64 total = 0;
    for (const auto& [block, warp] : warps[pair.first]) total += block_length[block];
    if (cycles > 0)
      result.push_back(
          {pair.first, pair.second, static_cast<double>(cycles) / static_cast<double>(total)});
  }
  std::ranges::sort(result, [](const Starvation& a, const Starvation& b) {
    return std::tie(b.share, a.role, a.supplier) < std::tie(a.share, b.role, b.supplier);
  });
  return result;
}

std::string Timeline::summary() const {
  std::string text =
      absl::StrFormat("%s: %d %s cycles%s\n", kernel, length_of(*this),
                      logical_time ? "logical" : "SM", truncated ? " (cut short)" : "");
  for (const Starvation& starved : starvation()) {
    absl::StrAppendFormat(&text, "  '%s' waits %.0f%% of the time for %s\n", starved.role,
                          100 * starved.share, starved.supplier);
  }
  for (const BankUse& use : bank_use) {
    if (use.conflicts == 0) continue;
    absl::StrAppendFormat(&text, "  %s:%d: %d bank conflicts in %d accesses\n", use.file, use.line,
                          use.conflicts, use.accesses);
  }
  if (!bank_use.empty() && bank_use.front().conflicts == 0) text += "  no bank conflicts\n";
  return text;
}

std::string to_perfetto_json(std::span<const Timeline> launches) {
  constexpr int kProcessesPerLaunch = 16;
  Json events = Json::array();
  double start_us = 0;
  int first_process = 1;
  for (const Timeline& launch : launches) {
    append_launch(launch, first_process, start_us, events);
    start_us += static_cast<double>(length_of(launch)) / launch.cycles_per_us;
    first_process += kProcessesPerLaunch;
  }
  const Json trace{{"displayTimeUnit", "ns"}, {"traceEvents", std::move(events)}};
  return trace.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tilepipe
