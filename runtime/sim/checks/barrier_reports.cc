#include <algorithm>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/checks/barrier_reports.h>

namespace tilepipe::sim {

std::string short_name(const Barrier& barrier) {
  if (*barrier.name.owner == '\0')
    return absl::StrFormat("barrier at offset %d", barrier.offset - kSmemStart);
  return absl::StrFormat("%s%s%s", barrier.name.owner, *barrier.name.purpose == '\0' ? "" : ".",
                         barrier.name.purpose);
}

u32 known_phases(const Knowledge& knowledge, const Barrier& barrier) {
  return std::max(knowledge.seen->at(barrier.actor), 1U) - 1;
}

std::string title_of(const Barrier& barrier) {
  const std::string stage =
      *barrier.name.owner == '\0' ? "" : absl::StrFormat(" of stage %d", barrier.name.stage);
  return absl::StrFormat("'%s'%s in block %d", short_name(barrier), stage, barrier.block->index);
}

Report::Barrier state_of(const Barrier& barrier, u32 parity) {
  return {.name = short_name(barrier),
          .stage = barrier.name.stage,
          .parity = static_cast<int>(parity),
          .arrivals = static_cast<int>(barrier.expected - barrier.pending),
          .expected_arrivals = static_cast<int>(barrier.expected),
          .bytes = barrier.delivered_bytes,
          .expected_bytes = barrier.expected_bytes,
          .supplier = barrier.name.supplier};
}

Report byte_count_report(const Barrier& barrier, i64 expected, i64 delivered) {
  Report report{.kind = ReportKind::kByteCount,
                .headline = absl::StrFormat("%s has %d bytes expected and %d delivered",
                                            title_of(barrier), expected, delivered),
                .lines = {barrier.last_expect
                              ? line_of(*barrier.last_expect, "expects the bytes")
                              : line_of(barrier.last_arrival, "arrives, and expects no bytes")},
                .advice = "Expect each whole box, even where it hangs over the tensor's edge."};
  Report::Barrier& state =
      report.lines[0].barrier.emplace(state_of(barrier, barrier.completed % 2));
  state.expected_bytes = expected;
  state.bytes = delivered;
  if (barrier.last_copy)
    report.lines.push_back(line_of(*barrier.last_copy, "issues the last copy"));
  return report;
}

}  // namespace tilepipe::sim
