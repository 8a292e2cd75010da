#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/checks/barrier_reports.h>
#include <tilepipe/runtime/sim/units/mbarrier.h>

namespace tilepipe::sim {
namespace {

constexpr i64 kMaxCount = (1 << 20) - 1;
constexpr u64 kSignalCycles = 20;

}  // namespace

void MbarrierUnit::mbarrier_init(u32 address, u32 count, Site site) {
  Thread& thread = core_.current();
  const SharedPlace place = memory_.locate(thread, address, 8, 8, site);
  if (count < 1 || count > kMaxCount || place.block != thread.block) {
    core_.fail(ReportKind::kMisuse,
               "a thread initialises a barrier of its own block, with a count of 1 to 2^20 - 1",
               thread.at(site), absl::StrFormat("gives a count of %d", static_cast<i32>(count)));
  }
  std::unique_ptr<Barrier>& slot = place.block->barriers[place.offset];
  if (slot != nullptr) {
    barrier_checks_.report_second_init(*slot, thread.at(site));
    place.block->former_barriers.push_back(std::move(slot));
  }
  slot = std::make_unique<Barrier>();
  slot->block = place.block;
  slot->offset = place.offset;
  slot->initialiser = thread.at(site);
  slot->actor = place.block->cluster->actors++;
  slot->expected = slot->pending = count;
  core_.learn(thread, slot->actor, 1);
  thread.unfenced_inits.push_back(slot->actor);
}

void MbarrierUnit::invalidate(u32 address, Site site) {
  Thread& thread = core_.current();
  const Barrier& barrier = find_barrier(thread, address, site);
  if (barrier.block != thread.block)
    core_.misuse("a thread invalidates a barrier of its own block", site);
  barrier_checks_.check_idle(barrier, thread, site);
  thread.block->former_barriers.push_back(
      std::move(thread.block->barriers.extract(barrier.offset).mapped()));
}

void MbarrierUnit::fence_mbarrier_init() {
  Thread& thread = core_.current();
  for (const u32 actor : std::exchange(thread.unfenced_inits, {}))
    thread.fenced_inits.push_back(actor);
}

void MbarrierUnit::name_barrier(u32 address, const isa::BarrierName& name) {
  const auto& barriers = core_.current().block->barriers;
  if (const auto found = barriers.find(address % (1U << kRankShift)); found != barriers.end())
    found->second->name = name;
}

Barrier& MbarrierUnit::find_barrier(Thread& thread, u32 address, Site site) {
  const SharedPlace place = memory_.locate(thread, address, 8, 8, site);
  const auto found = place.block->barriers.find(place.offset);
  Barrier* barrier = found == place.block->barriers.end() ? nullptr : found->second.get();
  barrier_checks_.check_visible(thread, barrier, *place.block, site);
  return *barrier;
}

void MbarrierUnit::mbarrier_update(u32 address, const BarrierUpdate& update, Site site) {
  Thread& thread = core_.current();
  Barrier& barrier = find_barrier(thread, address, site);
  if (core_.options.checks && barrier.block != thread.block)
    accesses_.note_visitor(*barrier.block,
                           {thread.knowledge.now, thread.at(site), "arrives on a barrier of"});
  update_barrier(barrier, update, thread.knowledge, thread.at(site), thread.time + kSignalCycles);
  if (core_.options.checks) ++thread.knowledge.now.step;
}

void MbarrierUnit::update_barrier(Barrier& barrier, const BarrierUpdate& update,
                                  const Knowledge& knowledge, const Culprit& who, u64 time) {
  barrier_checks_.check_arrival(barrier, update, knowledge, who);
  if (update.expect_bytes > 0) barrier.last_expect = who;
  barrier.expected_bytes += update.expect_bytes;
  barrier.delivered_bytes += update.complete_bytes;
  if (std::abs(barrier.expected_bytes - barrier.delivered_bytes) > kMaxCount) {
    core_.fail(ReportKind::kByteCount, title_of(barrier) + " is owed more than 2^20 - 1 bytes", who,
               "adds the last of them");
  }
  if (update.arrivals > 0) {
    barrier.last_arrival = who;
    BarrierChecks::settle_debt(barrier, who);
  }
  if (update.drop) barrier.expected -= update.arrivals;
  barrier.pending -= update.arrivals;
  barrier.arrival_time = std::max(barrier.arrival_time, time);
  if (core_.options.checks) barrier.arrivals.add(knowledge);
  complete_phase_if_due(barrier);
  core_.scheduler.progress();
}

void MbarrierUnit::deliver(Barrier& barrier, u32 bytes, const Knowledge& issuer, const Culprit& who,
                           u64 time) {
  barrier.last_copy = who;
  barrier.delivered_bytes += bytes;
  barrier.arrival_time = std::max(barrier.arrival_time, time);
  if (core_.options.checks) {
    barrier_checks_.check_delivery(barrier, issuer);
    barrier.arrivals.add(issuer);
  }
  complete_phase_if_due(barrier);
}

// The phase's end tells of the copies, and of nothing else that the thread has done.
void MbarrierUnit::hold(Barrier& barrier, const Thread::CopyQueue& copies, Site site) {
  ++barrier.holds;
  barrier.arrival_time = std::max(barrier.arrival_time, copies.issued.end_time);
  if (!core_.options.checks) return;
  barrier_checks_.note_hold(core_.current(), barrier, site);
  barrier.arrivals.clock().raise(copies.actor, copies.issued.copies);
}

void MbarrierUnit::let_go(Barrier& barrier) {
  --barrier.holds;
  complete_phase_if_due(barrier);
}

void MbarrierUnit::complete_phase_if_due(Barrier& barrier) {
  if (barrier.pending != 0 || barrier.holds != 0 ||
      barrier.expected_bytes != barrier.delivered_bytes)
    return;
  ++barrier.completed;
  barrier.debts.clear();
  barrier.pending = barrier.expected;
  barrier.last_expected_bytes = std::exchange(barrier.expected_bytes, 0);
  barrier.last_delivered_bytes = std::exchange(barrier.delivered_bytes, 0);
  barrier.phase_time = barrier.arrival_time;
  if (core_.options.checks) {
    barrier_checks_.check_passes(barrier);
    barrier_checks_.check_holds(barrier);
    barrier.arrivals.clock().raise(barrier.actor, barrier.completed + 1);
    barrier.phase_clock = barrier.arrivals.share();
  }
  for (Thread* thread : std::exchange(barrier.waiters, {})) core_.scheduler.wake(*thread);
}

void MbarrierUnit::pass(Thread& thread, Barrier& barrier, u32 parity, Site site) {
  barrier_checks_.note_pass(thread, barrier, parity, site);
  if (core_.timeline == nullptr) return;
  const std::string supplier = *barrier.name.supplier == '\0'
                                   ? "other warps"
                                   : absl::StrFormat("'%s'", barrier.name.supplier);
  core_.wait_until(
      thread, barrier.phase_time,
      [&] { return absl::StrFormat("%s[%d]", short_name(barrier), barrier.name.stage); },
      supplier.c_str());
}

bool MbarrierUnit::mbarrier_wait(u32 address, u32 parity, bool block, Site site) {
  Thread& thread = core_.current();
  Barrier& barrier = find_barrier(thread, address, site);
  if (parity > 1 || barrier.block != thread.block)
    core_.misuse("a thread waits on its own block's barrier, with a parity of 0 or 1", site);
  thread.barrier = &barrier;
  thread.parity = parity;
  thread.site = site;
  if (block) {
    thread.loads = 0;
  } else {
    memory_.note_load(thread, address, site);
  }

  // The first count of phases that passes this wait, from what the thread knows.
  const u32 known = known_phases(thread.knowledge, barrier);
  const u32 awaited = known % 2 != parity ? known : known + 1;
  // A copy that has landed here may be late on a card. So every other try for one fails, and the
  // kernel takes both of its paths.
  if (!block && core_.launch.foreign && core_.options.checks && awaited > known &&
      barrier.last_expected_bytes > 0 && (++thread.tries + core_.options.seed) % 2 == 1)
    return false;
  while (true) {
    if (core_.options.checks && block && barrier.completed > awaited) {
      barrier_checks_.report_overtaken(thread, barrier, known, awaited, site);
      thread.barrier = nullptr;
      return true;
    }
    if (barrier.completed % 2 != parity) break;
    if (!block) return false;
    barrier.waiters.push_back(&thread);
    core_.sleep(thread, Thread::State::kAtMbarrier, site);
  }
  thread.barrier = nullptr;
  pass(thread, barrier, parity, site);
  return true;
}

}  // namespace tilepipe::sim
