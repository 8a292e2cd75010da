#include <algorithm>
#include <cstring>
#include <set>
#include <span>
#include <tuple>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/device/detail/probe_reader.h>

namespace tilepipe::detail {
namespace {

using isa::detail::ProbeBoard;
using isa::detail::ProbeTrace;

constexpr size_t kMaxLines = 8;

template <int N> std::string probe_text(const isa::detail::ProbeText<N>& text) {
  return {text.chars, strnlen(text.chars, N)};
}

Report::Barrier barrier_at(const ProbeBoard& board, u32 address) {
  const auto* named = std::ranges::find(board.barriers, address, &ProbeBoard::Barrier::address);
  if (named == std::end(board.barriers))
    return {.name = absl::StrFormat("barrier at %#x", address), .supplier = ""};
  return {.name = probe_text(named->owner) + "." + probe_text(named->purpose),
          .stage = named->stage,
          .supplier = probe_text(named->supplier)};
}

void describe(const ProbeBoard& board, const ProbeTrace::Event& event, Timeline::Span& span) {
  using Activity = Timeline::Activity;
  using Kind = ProbeTrace::Kind;
  const auto set = [&](Activity activity, std::string name, std::string supplier) {
    std::tie(span.activity, span.name, span.supplier) =
        std::tuple(activity, std::move(name), std::move(supplier));
  };
  switch (event.kind) {
    case Kind::kMmaWait: return set(Activity::kWait, "wgmma", "the tensor cores");
    case Kind::kStoreWait: return set(Activity::kWait, "TMA store", "TMA stores");
    case Kind::kLoad: return set(Activity::kCopy, "load issued", "");
    case Kind::kStore: return set(Activity::kCopy, "store issued", "");
    case Kind::kMma: return set(Activity::kMma, "wgmma issued", "");
    case Kind::kBarrierWait: break;
  }
  const Report::Barrier barrier = barrier_at(board, event.barrier);
  set(Activity::kWait, absl::StrFormat("%s[%d]", barrier.name, barrier.stage),
      barrier.supplier.empty() ? "other warps" : "'" + barrier.supplier + "'");
}

}  // namespace

std::optional<Report> read_hang(const ProbeBoard& board) {
  Report report{.kind = ReportKind::kDeadlock,
                .headline = "a barrier wait outlasted its limit on the GPU",
                .lines = {},
                .advice = "The simulator can tell which arrivals and bytes are owed."};
  std::set<std::tuple<std::string, int, u32>> seen;  // Most blocks hang alike.
  for (const auto& block : board.stuck) {
    for (int warp = 0; warp < ProbeBoard::kWarps && report.lines.size() < kMaxLines; ++warp) {
      const ProbeBoard::Stuck& stuck = block[warp];
      const std::string role = probe_text(board.roles[warp]);
      if (stuck.line == 0 || !seen.emplace(role, stuck.line, stuck.barrier).second) continue;
      Report::Barrier barrier = barrier_at(board, stuck.barrier);
      barrier.parity = static_cast<int>(stuck.parity);
      std::string text = absl::StrFormat("waits on '%s' of stage %d with parity %d", barrier.name,
                                         barrier.stage, barrier.parity);
      if (!barrier.supplier.empty()) text += "; owed by '" + barrier.supplier + "'";
      report.lines.push_back(
          {role, stuck.block, probe_text(stuck.file), stuck.line, text, barrier});
    }
  }
  if (report.lines.empty()) return std::nullopt;
  return report;
}

Timeline read_timeline(const ProbeBoard& board, const ProbeTrace& trace) {
  Timeline timeline;
  timeline.logical_time = false;
  for (int block = 0; block < ProbeTrace::kBlocks; ++block) {
    const size_t first_span = timeline.spans.size();
    u64 start = ~u64{0};
    for (int warp = 0; warp < ProbeBoard::kWarps; ++warp) {
      const std::string role = probe_text(board.roles[warp]);
      const bool follows_its_role = warp % 4 != 0 && probe_text(board.roles[warp - 1]) == role;
      const ProbeTrace::Warp& recorded = trace.warps[block][warp];
      timeline.truncated |= recorded.count > ProbeTrace::kEvents;
      for (const ProbeTrace::Event& event :
           std::span(recorded.events, std::min<u32>(recorded.count, ProbeTrace::kEvents))) {
        Timeline::Span span{.block = block,
                            .warp = warp,
                            .role = role.empty() ? "block" : role,
                            .name = "",
                            .supplier = "",
                            .begin = event.begin,
                            .end = event.end};
        describe(board, event, span);
        if (follows_its_role && span.activity != Timeline::Activity::kCopy) continue;
        start = std::min(start, span.begin);
        timeline.spans.push_back(std::move(span));
      }
    }
    // Each SM has its own clock.
    for (Timeline::Span& span : std::span(timeline.spans).subspan(first_span)) {
      span.begin -= start;
      span.end -= start;
    }
  }
  return timeline;
}

}  // namespace tilepipe::detail
