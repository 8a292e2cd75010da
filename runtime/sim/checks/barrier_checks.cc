#include <bit>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/checks/barrier_checks.h>
#include <tilepipe/runtime/sim/checks/barrier_reports.h>
#include <tilepipe/runtime/sim/checks/excuses.h>
#include <tilepipe/runtime/sim/checks/places.h>

namespace tilepipe::sim {

// As with an mbarrier's phases: a warp that is not ordered after the round before could have been
// counted in it.
void BarrierChecks::check_round(const Thread& thread, NamedBarrier& barrier, Site site) {
  const Knowledge& knowledge = thread.warp->leader().knowledge;
  barrier.arrivals.push_back({knowledge.now, thread.at(site)});
  for (const NamedBarrier::Arrival& earlier : barrier.last_round) {
    if (knowledge.knows(earlier.moment) || !core_.findings.wants(ReportKind::kSurplusArrival))
      continue;
    core_.findings.add(
        {.kind = ReportKind::kSurplusArrival,
         .headline = absl::StrFormat("named barrier %d gets more threads in a round than it counts",
                                     thread.named_barrier),
         .lines = {line_of(thread.at(site), "arrives with no wait for the end of the round before"),
                   line_of(earlier.who, "arrived in that round")},
         .advice = "Count every warp that comes, or give each group of warps its own barrier."});
  }
}

void BarrierChecks::report_different_collectives(const Thread& other, const Thread& thread,
                                                 Site site) {
  core_.findings.add(
      {.kind = ReportKind::kDivergentCollective,
       .headline =
           absl::StrFormat("the lanes of warp %d are at different collectives", thread.warp->index),
       .lines = {line_of(other.at(other.site),
                         absl::StrFormat("waits here in lane %d", other.lane())),
                 line_of(thread.at(site), absl::StrFormat("comes here in lane %d", thread.lane()))},
       .advice = "All 32 lanes must make the same call: move it out of the branch."});
  throw Fault();
}

void BarrierChecks::report_other_count(const NamedBarrier& barrier, int id, int threads,
                                       const Culprit& who) {
  const auto count = [&](int n) {
    return absl::StrFormat("counts %d threads", n == 0 ? core_.shape.threads : n);
  };
  core_.findings.add(
      {.kind = ReportKind::kMisuse,
       .headline = absl::StrFormat("two warps disagree on the count of named barrier %d", id),
       .lines = {line_of(barrier.first_arrival, count(barrier.expected_threads)),
                 line_of(who, count(threads))}});
}

// The launch stops here, since the bytes could count for either phase, and what follows from that
// would hide the cause.
void BarrierChecks::check_reload(Barrier& barrier, u32 offset, Site site) {
  const Thread& thread = core_.current();
  const u32 known = known_phases(thread.knowledge, barrier);
  const auto [entry, added] = barrier.loads.try_emplace(offset, known, thread.at(site));
  const auto [known_before, before] = std::exchange(entry->second, {known, thread.at(site)});
  if (added || known > known_before) return;
  const bool local = barrier.block == thread.block && before.block == thread.block->index;
  core_.findings.add(
      {.kind = local ? ReportKind::kSharedRace : ReportKind::kClusterRace,
       .headline = absl::StrFormat(
           "a tile of block %d is loaded again while it may still be in use", barrier.block->index),
       .lines = {line_of(before, "loads it, and signals " + title_of(barrier)),
                 line_of(thread.at(site), "loads it again, with no sign that that phase is over")},
       .advice = "Wait until every block that gets the tile has released it.",
       .place = shared_place(
           {&thread.block->cluster->blocks[offset >> kRankShift], offset % (1U << kRankShift)})});
  throw Fault();
}

void BarrierChecks::owe_arrival(u32 lease, u32 address, Site site) {
  if (!core_.options.checks) return;
  const Thread& thread = core_.current();
  const auto found = thread.block->barriers.find(address % (1U << kRankShift));
  if (found == thread.block->barriers.end()) return;
  const Culprit who = thread.at(site);
  settle_debt(*found->second, who);
  found->second->debts.push_back({&thread, lease, who});
}

void BarrierChecks::settle_debt(Barrier& barrier, const Culprit& arriver) {
  std::erase_if(barrier.debts, [&](const Barrier::Debt& debt) {
    return debt.who.warp == arriver.warp && debt.who.block == arriver.block;
  });
}

void BarrierChecks::check_passes(Barrier& barrier) {
  // A producer's first lap waits on fresh barriers by design, so that explains no other finding.
  const bool first_lap = barrier.phase_clock == nullptr;
  for (Barrier::Pass& wait : barrier.passes) {
    if (first_lap && !core_.findings.outranks(ReportKind::kPhaseSkipped)) wait.stale = false;
    const auto is_known = [&](Moment moment) {
      return barrier.arrivals.clock().at(moment.actor) >= moment.step;
    };
    if (!is_known(wait.moment) && !(wait.next_mma && is_known(*wait.next_mma)))
      report_skipped_phase(barrier, wait);
  }
  barrier.passes.clear();
}

void BarrierChecks::report_skipped_phase(const Barrier& barrier, const Barrier::Pass& wait) {
  // A wait that could not block is a cause of surplus arrivals; one that is overrun, their effect.
  const ReportKind rank = wait.stale ? ReportKind::kBarrierInit : ReportKind::kPhaseSkipped;
  if (!core_.findings.wants(rank)) return;
  Report report{
      .kind = ReportKind::kPhaseSkipped,
      .headline = absl::StrFormat("a wait races with the next phase of %s", title_of(barrier)),
      .lines = {line_of(wait.who, absl::StrFormat("waits with parity %d", wait.parity)),
                line_of(barrier.last_arrival,
                        "ends the next phase, and is not ordered after that wait")},
      .advice = wait.stale
                    ? "That parity is of a phase that was already over: flip it once for each lap."
                    : "The arriving side must first wait for a signal from the waiting side."};
  report.lines[0].barrier = state_of(barrier, wait.parity);
  core_.findings.add(rank, std::move(report));
}

void BarrierChecks::note_hold(Thread& thread, Barrier& barrier, Site site) {
  if (known_phases(thread.knowledge, barrier) < barrier.completed)
    report_loose_hold(barrier, thread.at(site));
  ++thread.knowledge.now.step;
  barrier.holders.emplace_back(thread.knowledge.now, thread.at(site));
}

void BarrierChecks::check_holds(Barrier& barrier) {
  for (const auto& [moment, who] : barrier.holders) {
    if (barrier.arrivals.clock().at(moment.actor) < moment.step) report_loose_hold(barrier, who);
  }
  barrier.holders.clear();
}

void BarrierChecks::report_loose_hold(const Barrier& barrier, const Culprit& who) {
  if (!core_.findings.wants(ReportKind::kPhaseSkipped)) return;
  core_.findings.add(
      {.kind = ReportKind::kPhaseSkipped,
       .headline = "an arrival of cp.async races with the end of a phase of " + title_of(barrier),
       .lines = {line_of(who, "ties its copies to whichever phase is open"),
                 line_of(barrier.last_arrival, "makes the phase's last counted arrival")},
       .advice = "Call isa::cp_async_arrive after the wait for the stage, and sync the copying "
                 "threads before one of them arrives."});
}

void BarrierChecks::report_second_init(const Barrier& barrier, const Culprit& who) {
  // While one is in use, a second initialisation loses arrivals or waiters.
  const bool idle =
      barrier.completed > 0 && barrier.pending == barrier.expected && barrier.waiters.empty();
  core_.findings.add(core_.findings.excused(
      {.kind = ReportKind::kBarrierInit,
       .headline = title_of(barrier) + " is initialised twice",
       .lines = {line_of(barrier.initialiser, "initialises it"), line_of(who, "does so again")},
       .advice = "Let one thread initialise each barrier, once."},
      idle ? "PTX asks for mbarrier.inval first." : nullptr));
  if (!idle || !core_.launch.foreign) throw Fault();
}

void BarrierChecks::check_idle(const Barrier& barrier, const Thread& thread, Site site) {
  if (barrier.waiters.empty() && barrier.expected_bytes == barrier.delivered_bytes) return;
  const Culprit user = barrier.waiters.empty() ? barrier.last_expect.value_or(barrier.last_arrival)
                                               : barrier.waiters[0]->at(barrier.waiters[0]->site);
  core_.findings.add(
      {.kind = ReportKind::kMisuse,
       .headline = title_of(barrier) + " is invalidated while it is in use",
       .lines = {line_of(user, "still uses it"), line_of(thread.at(site), "invalidates it")},
       .advice = "Wait for its last phase, and sync the block first."});
  throw Fault();
}

void BarrierChecks::check_visible(Thread& thread, const Barrier* barrier, const Block& block,
                                  Site site) {
  if (barrier != nullptr &&
      (!core_.options.checks || thread.knowledge.seen->at(barrier->actor) > 0))
    return;
  Report report{
      .kind = ReportKind::kBarrierInit,
      .headline = "a barrier is used before its initialisation is sure to be visible",
      .lines = {line_of(thread.at(site), absl::StrFormat("uses it, in block %d", block.index))},
      .advice =
          "Initialise it, call isa::fence_mbarrier_init(), and then sync the block, or the "
          "cluster if other blocks use it."};
  if (barrier != nullptr)
    report.lines.push_back(line_of(barrier->initialiser, "initialises " + title_of(*barrier)));
  const char* excuse = barrier == nullptr
                           ? nullptr
                           : excuse_by_relaxed_barrier(block.cluster->relaxed_clock_of(thread),
                                                       {block.cluster->index, barrier->actor, 1});
  core_.findings.add(core_.findings.excused(std::move(report), excuse));
  if (excuse == nullptr) throw Fault();
  core_.learn(thread, barrier->actor, 1);
}

void BarrierChecks::check_arrival(Barrier& barrier, const BarrierUpdate& update,
                                  const Knowledge& knowledge, const Culprit& who) {
  const bool too_many = update.arrivals > barrier.pending;
  const bool too_early = core_.options.checks && update.arrivals > 0 &&
                         known_phases(knowledge, barrier) < barrier.completed;
  const char* excuse = too_many || who.block == barrier.block->index
                           ? nullptr
                           : "That is safe only if one instruction arrives on every block's "
                             "barrier, and one of those orders this.";
  if ((too_many || too_early) &&
      core_.findings.wants(ReportKind::kSurplusArrival,
                           excuse == nullptr ? ReportLevel::kError : ReportLevel::kWarning,
                           who.site, barrier.initialiser.site)) {
    Report report{
        .kind = ReportKind::kSurplusArrival,
        .headline = absl::StrFormat("%s gets more than its %d arrivals in a phase",
                                    title_of(barrier), barrier.expected),
        .lines = {line_of(who, "arrives with no wait for the end of that phase before it")},
        .advice =
            "Every calling thread arrives: raise the count, let fewer arrive, or add the wait."};
    report.lines[0].barrier = state_of(barrier, barrier.completed % 2);
    if (barrier.last_arrival.site.line != 0)
      report.lines.push_back(line_of(barrier.last_arrival, "arrived before that"));
    report.lines.push_back(line_of(barrier.initialiser, "sets the count"));
    core_.findings.add(core_.findings.excused(std::move(report), excuse));
  }
  if (too_many) {
    // Only bytes are still owed, so it is already known what the phase's end is ordered after.
    if (barrier.pending == 0) check_passes(barrier);
    throw Fault();
  }
}

void BarrierChecks::check_delivery(const Barrier& barrier, const Knowledge& issuer) {
  // The phase that this copy was meant for has ended without it.
  if (known_phases(issuer, barrier) < barrier.completed &&
      core_.findings.wants(ReportKind::kByteCount)) {
    core_.findings.add(byte_count_report(barrier, barrier.last_expected_bytes,
                                         barrier.last_delivered_bytes + barrier.delivered_bytes));
  }
}

void BarrierChecks::note_pass(Thread& thread, Barrier& barrier, u32 parity, Site site) {
  if (!core_.options.checks) return;
  const bool stale = known_phases(thread.knowledge, barrier) == barrier.completed;
  if (!stale) core_.learn(thread, barrier.phase_clock);
  // A step of its own, so that what the thread published before does not vouch for it.
  ++thread.knowledge.now.step;
  if (!barrier.passes.empty() && barrier.passes.back().moment.actor == thread.knowledge.now.actor)
    barrier.passes.pop_back();
  // Once phases have gone wrong, a correct wait can look stale.
  barrier.passes.push_back({thread.knowledge.now, thread.at(site), parity,
                            stale && core_.findings.outranks(ReportKind::kPhaseSkipped)});
  if (!core_.launch.foreign) return;
  const Warpgroup& group = *thread.warp->group;
  barrier.passes.back().next_mma = {thread.knowledge.now.cluster, group.actor,
                                    group.commits + (group.open.instructions.empty() ? 1 : 2)};
}

void BarrierChecks::report_overtaken(Thread& thread, const Barrier& barrier, u32 known, u32 awaited,
                                     Site site) {
  const bool stale = awaited == known && core_.findings.outranks(ReportKind::kPhaseSkipped);
  report_skipped_phase(barrier, {{}, thread.at(site), thread.parity, stale});
  // The thread goes on as if it had seen its phase, and so may yet make the surplus arrival
  // that let the barrier overtake it.
  core_.learn(thread, barrier.actor, awaited + 1);
}

// For a warp whose live lanes have all gathered: whether that is too few.
bool BarrierChecks::report_divergence(const Warp& warp) {
  if (warp.gathered == kAllLanes ||
      (warp.gathered == warp.live && warp.collective < Collective::kShuffle))
    return false;
  const Thread& thread = warp.first_of(warp.gathered);
  core_.findings.add(
      {.kind = ReportKind::kDivergentCollective,
       .headline = absl::StrFormat("only %d lanes of warp %d reach a collective",
                                   std::popcount(warp.gathered), warp.index),
       .lines = {line_of(thread.at(thread.site), "waits there for lanes that have returned")},
       .advice = "All 32 lanes must make the same call: move it out of the branch."});
  return true;
}

}  // namespace tilepipe::sim
