#include <algorithm>
#include <map>
#include <tuple>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/checks/barrier_reports.h>
#include <tilepipe/runtime/sim/checks/stuck.h>

namespace tilepipe::sim {
namespace {

using State = Thread::State;

constexpr size_t kMaxLines = 8;

bool is_waiting_for_bytes_alone(const Barrier& barrier) {
  return barrier.pending == 0 && barrier.expected_bytes != barrier.delivered_bytes;
}

// Why a role that should have supplied a barrier has not.
std::string fate_of(const char* role, const Cluster& cluster) {
  for (const Block& block : cluster.blocks) {
    for (const Thread& thread : block.threads) {
      if (thread.state != State::kExited && std::string_view(thread.role) == role) return "";
    }
  }
  return ", which has returned";
}

const Barrier* awaited_by(const Thread& thread) {
  return thread.state == State::kAtMbarrier || thread.state == State::kPolling ? thread.barrier
                                                                               : nullptr;
}

Report::Line describe_stuck(const Thread& thread, int threads) {
  const Block& block = *thread.block;
  Report::Line line = line_of(thread.at(thread.site),
                              threads == 1 ? "" : absl::StrFormat("(%d threads) ", threads));
  if (threads > 1) line.warp = line.thread = -1;
  if (awaited_by(thread) != nullptr) {
    const Barrier& barrier = *thread.barrier;
    const Report::Barrier& state = line.barrier.emplace(state_of(barrier, thread.parity));
    absl::StrAppendFormat(&line.text,
                          "waits on %s with parity %d: %d of %d arrivals, %d of %d bytes",
                          title_of(barrier), state.parity, state.arrivals, state.expected_arrivals,
                          state.bytes, state.expected_bytes);
    if (!state.supplier.empty()) {
      absl::StrAppendFormat(&line.text, "; owed by '%s'%s", state.supplier,
                            fate_of(barrier.name.supplier, *block.cluster));
    }
  } else if (thread.state == State::kAtNamedBarrier) {
    const NamedBarrier& barrier = block.named_barriers[static_cast<size_t>(thread.named_barrier)];
    absl::StrAppendFormat(
        &line.text, "waits on named barrier %d: %d of %d threads", thread.named_barrier,
        barrier.arrived_warps * kWarpThreads,
        barrier.expected_threads == 0 ? block.live_warps * kWarpThreads : barrier.expected_threads);
  } else if (thread.state == State::kAtClusterBarrier) {
    absl::StrAppendFormat(&line.text, "waits on the cluster barrier: %d of %d warps",
                          block.cluster->arrived_warps, block.cluster->live_warps);
  } else if (thread.state == State::kWaitingForRegisters) {
    absl::StrAppendFormat(&line.text, "has %d registers and wants %d, with %d to spare",
                          thread.warp->registers, thread.warp->wanted_registers,
                          block.spare_registers);
  } else if (thread.state == State::kWaitingForWarpgroup) {
    absl::StrAppendFormat(&line.text, "issues an MMA with %d of its warpgroup's 4 warps",
                          thread.warp->group->at_mma.size());
  } else if (thread.state == State::kWaitingForTensorMemory) {
    u32 held = 0;
    for (const auto& [first, allocation] : block.tensor_memory->allocations)
      held += allocation.columns;
    absl::StrAppendFormat(&line.text,
                          "waits for tensor memory, of which its block holds %d columns", held);
  } else if (thread.state == State::kPolling) {
    line.text += "keeps reading memory that nobody changes";
  } else {
    line.text += "waits for the other lanes of its warp";
  }
  return line;
}

// A line for each place at which a stage was acquired whose signal the barrier still lacks.
void describe_debts(const Barrier& barrier, std::vector<Report::Line>& lines) {
  const size_t first = lines.size();
  for (const auto& [thread, lease, who] : barrier.debts) {
    const bool held = std::ranges::find(thread->leases, lease) != thread->leases.end();
    Report::Line line = line_of(
        who, absl::StrFormat("acquired a stage here, and %s without signalling %s",
                             held ? "still holds it" : "dropped its handle", title_of(barrier)));
    line.thread = -1;
    const auto same = std::ranges::find_if(
        lines.begin() + static_cast<ptrdiff_t>(first), lines.end(), [&](const Report::Line& other) {
          return other.line == line.line && other.file == line.file && other.text == line.text;
        });
    if (same == lines.end()) {
      lines.push_back(std::move(line));
    } else {
      same->warp = -1;
    }
  }
}

}  // namespace

void report_stuck(Core& core, std::span<const std::unique_ptr<Cluster>> resident,
                  int blocks_ended) {
  using Key = std::tuple<int, std::string_view, int, State, const Barrier*, int>;
  std::map<Key, size_t> index;
  std::vector<std::pair<const Thread*, int>> groups;
  Report report{.kind = ReportKind::kDeadlock,
                .headline = "every thread that is left waits for another",
                .lines = {}};
  const auto reclassify = [&](ReportKind kind, const char* headline) {
    if (report.kind != ReportKind::kDeadlock && report.kind <= kind) return;
    report.kind = kind;
    report.headline = headline;
  };
  for (const auto& cluster : resident) {
    for (const Block& block : cluster->blocks) {
      for (const auto& [offset, barrier] : block.barriers) {
        if (!is_waiting_for_bytes_alone(*barrier)) continue;
        core.findings.add(
            byte_count_report(*barrier, barrier->expected_bytes, barrier->delivered_bytes));
      }
      for (const Thread& thread : block.threads) {
        if (thread.state == State::kExited) continue;
        const int named = thread.state == State::kAtNamedBarrier ? thread.named_barrier : 0;
        const auto [entry, added] = index.try_emplace(
            {block.index, thread.role, thread.site.line, thread.state, thread.barrier, named},
            groups.size());
        if (added) groups.emplace_back(&thread, 0);
        ++groups[entry->second].second;
        if (thread.state == State::kPolling)
          reclassify(ReportKind::kEndlessSpin, "a loop waits for something that never comes");
        if (thread.state != State::kWaitingForRegisters &&
            thread.state != State::kWaitingForWarpgroup)
          continue;
        // The rest of its warpgroup can never come, or has come and gets no registers.
        const auto first = static_cast<size_t>(thread.warp->index / 4) * 4;
        const std::span<const Warp> warps =
            std::span(block.warps).subspan(first, std::min<size_t>(4, block.warps.size() - first));
        if (warps.size() < 4 || std::ranges::count(warps, 0U, &Warp::live) > 0) {
          reclassify(ReportKind::kDivergentCollective,
                     "only part of a warpgroup reaches a collective");
        } else if (thread.state == State::kWaitingForRegisters) {
          reclassify(ReportKind::kBudget, "the roles want more registers than the block has");
        }
      }
    }
  }
  std::vector<const Barrier*> awaited;
  for (const auto& [thread, count] : std::span(groups).first(std::min(groups.size(), kMaxLines))) {
    report.lines.push_back(describe_stuck(*thread, count));
    const Barrier* barrier = awaited_by(*thread);
    if (barrier != nullptr && std::ranges::count(awaited, barrier) == 0) awaited.push_back(barrier);
  }
  for (const Barrier* barrier : awaited) describe_debts(*barrier, report.lines);
  if (groups.size() > kMaxLines)
    report.advice = absl::StrFormat("%d more groups of threads wait.", groups.size() - kMaxLines);
  const int unstarted =
      core.launch.blocks - blocks_ended - static_cast<int>(resident.size()) * core.shape.cluster;
  if (report.kind == ReportKind::kEndlessSpin && unstarted > 0) {
    absl::StrAppendFormat(&report.advice, "%s%d blocks cannot start until one of these ends.",
                          report.advice.empty() ? "" : " ", unstarted);
  }
  core.findings.add(std::move(report));
}

}  // namespace tilepipe::sim
