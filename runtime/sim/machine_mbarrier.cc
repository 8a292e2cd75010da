// The mbarrier unit.
//
// Its checks rest on one rule: whoever adds to a phase, or waits for one, must be ordered after the
// end of the phase before. Otherwise the schedule decides which phase they get.
#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

constexpr i64 kMaxCount = (1 << 20) - 1;
constexpr u64 kSignalCycles = 20;

std::string short_name(const Barrier& barrier) {
  if (*barrier.name.owner == '\0')
    return absl::StrFormat("barrier at offset %d", barrier.offset - kSmemStart);
  return absl::StrFormat("%s%s%s", barrier.name.owner, *barrier.name.purpose == '\0' ? "" : ".",
                         barrier.name.purpose);
}

// The phases that are over, as far as this knowledge goes.
u32 known_phases(const Knowledge& knowledge, const Barrier& barrier) {
  return std::max(knowledge.seen->at(barrier.actor), 1U) - 1;
}

}  // namespace

std::string Machine::title_of(const Barrier& barrier) {
  const std::string stage =
      *barrier.name.owner == '\0' ? "" : absl::StrFormat(" of stage %d", barrier.name.stage);
  return absl::StrFormat("'%s'%s in block %d", short_name(barrier), stage, barrier.block->index);
}

Report::Barrier Machine::state_of(const Barrier& barrier, u32 parity) {
  return {.name = short_name(barrier),
          .stage = barrier.name.stage,
          .parity = static_cast<int>(parity),
          .arrivals = static_cast<int>(barrier.expected - barrier.pending),
          .expected_arrivals = static_cast<int>(barrier.expected),
          .bytes = barrier.delivered_bytes,
          .expected_bytes = barrier.expected_bytes,
          .supplier = barrier.name.supplier};
}

Report Machine::byte_count_report(const Barrier& barrier, i64 expected, i64 delivered) {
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

void Machine::mbarrier_init(u32 address, u32 count, Site site) {
  Thread& thread = current();
  const SharedPlace place = locate(thread, address, 8, 8, site);
  if (count < 1 || count > kMaxCount || place.block != thread.block) {
    fail(ReportKind::kMisuse,
         "a thread initialises a barrier of its own block, with a count of 1 to 2^20 - 1",
         thread.at(site), absl::StrFormat("gives a count of %d", static_cast<i32>(count)));
  }
  std::unique_ptr<Barrier>& slot = place.block->barriers[place.offset];
  if (slot != nullptr) {
    findings_.add({.kind = ReportKind::kBarrierInit,
                   .headline = title_of(*slot) + " is initialised twice",
                   .lines = {line_of(slot->initialiser, "initialises it"),
                             line_of(thread.at(site), "does so again")},
                   .advice = "Let one thread initialise each barrier, once."});
    throw Fault();
  }
  slot = std::make_unique<Barrier>();
  slot->block = place.block;
  slot->offset = place.offset;
  slot->initialiser = thread.at(site);
  slot->actor = place.block->cluster->actors++;
  slot->expected = slot->pending = count;
  learn(thread, slot->actor, 1);
  thread.unfenced_inits.push_back(slot->actor);
}

void Machine::fence_mbarrier_init() {
  Thread& thread = current();
  for (const u32 actor : std::exchange(thread.unfenced_inits, {}))
    thread.fenced_inits.push_back(actor);
}

void Machine::name_barrier(u32 address, const isa::BarrierName& name) {
  const auto& barriers = current().block->barriers;
  if (const auto found = barriers.find(address % (1U << kRankShift)); found != barriers.end())
    found->second->name = name;
}

Barrier& Machine::find_barrier(const Thread& thread, u32 address, Site site) {
  const SharedPlace place = locate(thread, address, 8, 8, site);
  const auto found = place.block->barriers.find(place.offset);
  Barrier* barrier = found == place.block->barriers.end() ? nullptr : found->second.get();
  if (barrier != nullptr && (!options_.checks || thread.knowledge.seen->at(barrier->actor) > 0))
    return *barrier;
  Report report{
      .kind = ReportKind::kBarrierInit,
      .headline = "a barrier is used before its initialisation is sure to be visible",
      .lines = {line_of(thread.at(site),
                        absl::StrFormat("uses it, in block %d", place.block->index))},
      .advice =
          "Initialise it, call isa::fence_mbarrier_init(), and then sync the block, or the "
          "cluster if other blocks use it."};
  if (barrier != nullptr)
    report.lines.push_back(line_of(barrier->initialiser, "initialises " + title_of(*barrier)));
  findings_.add(std::move(report));
  throw Fault();
}

void Machine::mbarrier_update(u32 address, const BarrierUpdate& update, Site site) {
  Thread& thread = current();
  Barrier& barrier = find_barrier(thread, address, site);
  if (options_.checks && barrier.block != thread.block)
    note_visitor(*barrier.block,
                 {thread.knowledge.now, thread.at(site), "arrives on a barrier of"});
  update_barrier(barrier, update, thread.knowledge, thread.at(site), thread.time + kSignalCycles);
  if (options_.checks) ++thread.knowledge.now.step;
}

void Machine::update_barrier(Barrier& barrier, const BarrierUpdate& update,
                             const Knowledge& knowledge, const Culprit& who, u64 time) {
  const bool too_many = update.arrivals > barrier.pending;
  const bool too_early = options_.checks && update.arrivals > 0 &&
                         known_phases(knowledge, barrier) < barrier.completed;
  if ((too_many || too_early) && findings_.wants(ReportKind::kSurplusArrival)) {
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
    findings_.add(std::move(report));
  }
  if (too_many) {
    // Only bytes are still owed, so it is already known what the phase's end is ordered after.
    if (barrier.pending == 0) check_passes(barrier);
    throw Fault();
  }

  if (update.expect_bytes > 0) barrier.last_expect = who;
  barrier.expected_bytes += update.expect_bytes;
  barrier.delivered_bytes += update.complete_bytes;
  if (std::abs(barrier.expected_bytes - barrier.delivered_bytes) > kMaxCount) {
    fail(ReportKind::kByteCount, title_of(barrier) + " is owed more than 2^20 - 1 bytes", who,
         "adds the last of them");
  }
  if (update.arrivals > 0) barrier.last_arrival = who;
  if (update.drop) barrier.expected -= update.arrivals;
  barrier.pending -= update.arrivals;
  barrier.arrival_time = std::max(barrier.arrival_time, time);
  if (options_.checks) barrier.arrivals.add(knowledge);
  complete_phase_if_due(barrier);
  scheduler_.progress();
}

void Machine::deliver(Barrier& barrier, u32 bytes, const Knowledge& issuer, const Culprit& who,
                      u64 time) {
  barrier.last_copy = who;
  barrier.delivered_bytes += bytes;
  barrier.arrival_time = std::max(barrier.arrival_time, time);
  if (options_.checks) {
    // The phase that this copy was meant for has ended without it.
    if (known_phases(issuer, barrier) < barrier.completed &&
        findings_.wants(ReportKind::kByteCount)) {
      findings_.add(byte_count_report(barrier, barrier.last_expected_bytes,
                                      barrier.last_delivered_bytes + barrier.delivered_bytes));
    }
    barrier.arrivals.add(issuer);
  }
  complete_phase_if_due(barrier);
}

// The launch stops here, since the bytes could count for either phase, and what follows from that
// would hide the cause.
void Machine::check_reload(Barrier& barrier, u32 offset, Site site) {
  const Thread& thread = current();
  const u32 known = known_phases(thread.knowledge, barrier);
  const auto [entry, added] = barrier.loads.try_emplace(offset, known, thread.at(site));
  const auto [known_before, before] = std::exchange(entry->second, {known, thread.at(site)});
  if (added || known > known_before) return;
  const bool local = barrier.block == thread.block && before.block == thread.block->index;
  findings_.add(
      {.kind = local ? ReportKind::kSharedRace : ReportKind::kClusterRace,
       .headline = absl::StrFormat(
           "a tile of block %d is loaded again while it may still be in use", barrier.block->index),
       .lines = {line_of(before, "loads it, and signals " + title_of(barrier)),
                 line_of(thread.at(site), "loads it again, with no sign that that phase is over")},
       .advice = "Wait until every block that gets the tile has released it."});
  throw Fault();
}

void Machine::complete_phase_if_due(Barrier& barrier) {
  if (barrier.pending != 0 || barrier.expected_bytes != barrier.delivered_bytes) return;
  ++barrier.completed;
  barrier.pending = barrier.expected;
  barrier.last_expected_bytes = std::exchange(barrier.expected_bytes, 0);
  barrier.last_delivered_bytes = std::exchange(barrier.delivered_bytes, 0);
  barrier.phase_time = barrier.arrival_time;
  if (options_.checks) {
    check_passes(barrier);
    barrier.arrivals.clock().raise(barrier.actor, barrier.completed + 1);
    barrier.phase_clock = barrier.arrivals.share();
  }
  for (Thread* thread : std::exchange(barrier.waiters, {})) scheduler_.wake(*thread);
}

void Machine::check_passes(Barrier& barrier) {
  // A producer's first lap waits on fresh barriers by design, so that explains no other finding.
  const bool first_lap = barrier.phase_clock == nullptr;
  for (Barrier::Pass& wait : barrier.passes) {
    if (first_lap && !findings_.wants(ReportKind::kPhaseSkipped)) wait.stale = false;
    if (barrier.arrivals.clock().at(wait.moment.actor) < wait.moment.step)
      report_skipped_phase(barrier, wait);
  }
  barrier.passes.clear();
}

void Machine::report_skipped_phase(const Barrier& barrier, const Barrier::Pass& wait) {
  // A wait that could not block is a cause of surplus arrivals; one that is overrun, their effect.
  const ReportKind rank = wait.stale ? ReportKind::kBarrierInit : ReportKind::kPhaseSkipped;
  if (!findings_.wants(rank)) return;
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
  findings_.add(rank, std::move(report));
}

void Machine::pass(Thread& thread, Barrier& barrier, u32 parity, Site site) {
  if (options_.checks) {
    const bool stale = known_phases(thread.knowledge, barrier) == barrier.completed;
    if (!stale) learn(thread, barrier.phase_clock);
    // A step of its own, so that what the thread published before does not vouch for it.
    ++thread.knowledge.now.step;
    if (!barrier.passes.empty() && barrier.passes.back().moment.actor == thread.knowledge.now.actor)
      barrier.passes.pop_back();
    // Once phases have gone wrong, a correct wait can look stale.
    barrier.passes.push_back({thread.knowledge.now, thread.at(site), parity,
                              stale && findings_.wants(ReportKind::kPhaseSkipped)});
  }
  if (timeline_ == nullptr) return;
  const std::string supplier = *barrier.name.supplier == '\0'
                                   ? "other warps"
                                   : absl::StrFormat("'%s'", barrier.name.supplier);
  wait_until(
      thread, barrier.phase_time,
      [&] { return absl::StrFormat("%s[%d]", short_name(barrier), barrier.name.stage); },
      supplier.c_str());
}

bool Machine::mbarrier_wait(u32 address, u32 parity, bool block, Site site) {
  Thread& thread = current();
  Barrier& barrier = find_barrier(thread, address, site);
  if (parity > 1 || barrier.block != thread.block)
    misuse("a thread waits on its own block's barrier, with a parity of 0 or 1", site);
  thread.barrier = &barrier;
  thread.parity = parity;
  thread.site = site;
  if (block) {
    thread.loads = 0;
  } else {
    note_load(thread, address, site);
  }

  // The first count of phases that passes this wait, from what the thread knows.
  const u32 known = known_phases(thread.knowledge, barrier);
  const u32 awaited = known % 2 != parity ? known : known + 1;
  while (true) {
    if (options_.checks && block && barrier.completed > awaited) {
      const bool stale = awaited == known && findings_.wants(ReportKind::kPhaseSkipped);
      report_skipped_phase(barrier, {{}, thread.at(site), parity, stale});
      // The thread goes on as if it had seen its phase, and so may yet make the surplus arrival
      // that let the barrier overtake it.
      learn(thread, barrier.actor, awaited + 1);
      thread.barrier = nullptr;
      return true;
    }
    if (barrier.completed % 2 != parity) break;
    if (!block) return false;
    barrier.waiters.push_back(&thread);
    sleep(thread, Thread::State::kAtMbarrier, site);
  }
  thread.barrier = nullptr;
  pass(thread, barrier, parity, site);
  return true;
}

}  // namespace tilepipe::sim
