#include <algorithm>
#include <cstring>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/checks/barrier_reports.h>
#include <tilepipe/runtime/sim/checks/excuses.h>
#include <tilepipe/runtime/sim/checks/places.h>

namespace tilepipe::sim {
namespace {

// A lease is its serial number in its thread, times this, plus the index of its site.
constexpr u32 kLeaseSites = 256;

bool stores_same_bytes(const MemoryOperand& operand, const u8* there) {
  return operand.stored != nullptr && std::memcmp(there, operand.stored, operand.bytes) == 0;
}

}  // namespace

void AccessChecks::note_visitor(Block& block, const Block::Visitor& visitor) {
  if (block.live_warps == 0) return report_early_exit(block, visitor);
  block.visitors[visitor.done.actor] = visitor;
}

void AccessChecks::report_early_exit(const Block& block, const Block::Visitor& visitor) {
  Report report{
      .kind = ReportKind::kEarlyExit,
      .headline =
          absl::StrFormat("block %d may exit while its shared memory is still needed", block.index),
      .lines = {line_of(visitor.who, absl::StrFormat("%s block %d", visitor.what, block.index))},
      .advice = visitor.who.block == block.index
                    ? "Wait for it before the block ends."
                    : "End with drain() or isa::sync_cluster(), so that the block outlives it."};
  if (block.last_exit.site.line != 0) {
    report.lines.push_back(
        line_of(block.last_exit, "returns after this line, with no wait for that"));
  }
  const char* excuse =
      visitor.is_own_store
          ? "A card finishes a block's TMA stores before it gives the memory to another."
          : nullptr;
  for (const Thread& thread : block.threads) {
    if (excuse == nullptr)
      excuse = excuse_by_relaxed_barrier(block.cluster->relaxed_clock_of(thread), visitor.done);
  }
  core_.findings.add(core_.findings.excused(std::move(report), excuse));
}

void AccessChecks::check_exit(Block& block) {
  for (const auto& [actor, visitor] : block.visitors) {
    if (block.exits.clock().at(actor) < visitor.done.step) report_early_exit(block, visitor);
  }
  if (std::ranges::count(block.decoy_storage, kDecoyByte) != std::ssize(block.decoy_storage)) {
    core_.findings.add(
        {.kind = ReportKind::kUnsupported,
         .headline = "the kernel stores to a plain member of Smem, which the simulator cannot see",
         .lines = {},
         .advice = "Make it an SMemArray's Storage, and use the view."});
  }
}

void AccessChecks::refuse_overwriting_barriers(const Thread& thread, SharedPlace place, u32 bytes,
                                               Site site) {
  auto& barriers = place.block->barriers;
  for (auto next = barriers.lower_bound(place.offset / 8 * 8);
       next != barriers.end() && next->first < place.offset + bytes; next = barriers.erase(next)) {
    core_.findings.add(core_.findings.excused(
        {.kind = ReportKind::kOutOfBounds,
         .headline = "a store lands on the barrier " + title_of(*next->second),
         .lines = {line_of(next->second->initialiser, "initialises it"),
                   line_of(thread.at(site), "writes there")},
         .place = shared_place({place.block, std::max(place.offset, next->first)})},
        "PTX asks for mbarrier.inval first. Any later use of the barrier is an error."));
    if (!core_.launch.foreign) throw Fault();
    place.block->former_barriers.push_back(std::move(next->second));
  }
}

// A block has started once a cluster barrier is over, or once it has been heard from.
void AccessChecks::check_started(const Thread& thread, SharedPlace place, Site site) {
  const Block& peer = *place.block;
  const auto heard = [&](const Thread& other) {
    return thread.knowledge.seen->at(other.knowledge.now.actor) > 0;
  };
  if (thread.cluster_waits > 0 || !core_.findings.wants(ReportKind::kClusterRace) ||
      std::ranges::any_of(peer.threads, heard))
    return;
  core_.findings.add({.kind = ReportKind::kClusterRace,
                      .headline = absl::StrFormat("block %d may not have started yet", peer.index),
                      .lines = {line_of(thread.at(site), "reaches into its shared memory")},
                      .advice = "Begin with isa::sync_cluster().",
                      .place = shared_place(place)});
}

void AccessChecks::drain_loads(Thread& thread) {
  thread.warp->loads.drain(thread.lane(), thread.knowledge.now, thread.warp->meetings);
}

void AccessChecks::fence_global() {
  if (core_.options.checks) core_.checker.fence_global(core_.current());
}

u32 AccessChecks::open_lease(Site site) {
  if (!core_.options.checks) return 0;
  Thread& thread = core_.current();
  auto& sites = thread.lease_sites;
  const auto same = [&](Site other) { return other.line == site.line && other.file == site.file; };
  // The last index stands for all sites that have none of their own.
  const auto index = static_cast<u32>(std::ranges::find_if(sites, same) - sites.begin());
  if (index == sites.size() && index + 1 < kLeaseSites) sites.push_back(site);
  return thread.leases.emplace_back(++thread.leases_opened * kLeaseSites + index);
}

void AccessChecks::close_lease(u32 lease, Site site) {
  Thread& thread = core_.current();
  thread.leases.erase(std::remove(thread.leases.begin(), thread.leases.end(), lease),
                      thread.leases.end());
  thread.closed_leases[lease / kLeaseSites % thread.closed_leases.size()] = {lease, site};
}

void AccessChecks::check_lease(const Thread& thread, u32 lease, Site site,
                               std::optional<SharedPlace> place) {
  if (lease == 0 || std::ranges::find(thread.leases, lease) != thread.leases.end()) return;
  if (!core_.findings.wants(ReportKind::kUseAfterRelease)) return;
  Report report{.kind = ReportKind::kUseAfterRelease,
                .headline = "a tile is used after its stage's handle has ended",
                .lines = {line_of(thread.at(site), "uses the tile")},
                .advice = "Keep the handle in a variable for as long as its tiles are in use."};
  if (const auto& [closed, where] =
          thread.closed_leases[lease / kLeaseSites % thread.closed_leases.size()];
      closed == lease) {
    report.lines.push_back(line_of(thread.at(where), "had let go of this stage"));
  } else if (lease % kLeaseSites < thread.lease_sites.size()) {
    report.lines.push_back(line_of(thread.at(thread.lease_sites[lease % kLeaseSites]),
                                   "had acquired this stage, several stages ago"));
  }
  if (place) report.place = shared_place(*place);
  core_.findings.add(std::move(report));
}

void AccessChecks::defer_update(u64 address, u32 bytes, Site site) {
  deferred_.try_emplace(address + bytes, DeferredUpdate{bytes, core_.current().at(site)});
}

void AccessChecks::check_not_deferred(u64 address, u64 bytes, const Culprit& storer) {
  const auto next = deferred_.upper_bound(address);
  if (next == deferred_.end() || next->first - next->second.bytes >= address + bytes ||
      !core_.findings.wants(ReportKind::kMisuse))
    return;
  core_.findings.add(
      {.kind = ReportKind::kMisuse,
       .headline =
           "a store follows an accumulator's update, which is applied only after the kernel",
       .lines = {line_of(next->second.who, "updates an element through an Accumulator"),
                 line_of(storer, "then stores to that element")},
       .advice = "Store before the update, or in another kernel.",
       .place = global_place(core_.memory, std::max(address, next->first - next->second.bytes))});
}

void AccessChecks::check_global(const Thread& thread, const GlobalMemory::Allocation& allocation,
                                const MemoryOperand& operand, Agent agent, bool writes, Site site) {
  if (writes && agent != Agent::kAtomic && !deferred_.empty())
    check_not_deferred(operand.address, operand.bytes, thread.at(site));
  if (!core_.options.checks || !allocation.checked) return;
  const Touch how = !writes                   ? Touch::kRead
                    : agent == Agent::kAtomic ? Touch::kAtomic
                                              : Touch::kWrite;
  check_other_work(operand.address, operand.bytes, how, thread.knowledge, *thread.block->cluster,
                   thread.at(site));
  History::Visit visit = core_.checker.visit(core_.checker.access_by(thread, agent, writes, site),
                                             {&thread.knowledge, 1});
  core_.checker.touch_global(visit, operand.address, operand.bytes);
  core_.checker.conclude_global(visit, stores_same_bytes(operand, host_pointer(operand.address)));
  if (writes) allocation.mark_written(operand.address, operand.bytes);
  if (!thread.may_load_unwritten && !allocation.is_written(operand.address, operand.bytes))
    core_.checker.report_unwritten(visit.access(), allocation, operand.address);
}

void AccessChecks::check_shared(Thread& thread, SharedPlace place, const MemoryOperand& operand,
                                Agent agent, bool writes, Site site) {
  if (!core_.options.checks) return;
  check_lease(thread, operand.lease, site, place);
  History::Visit visit = core_.checker.visit(core_.checker.access_by(thread, agent, writes, site),
                                             {&thread.knowledge, 1});
  RaceChecker::touch_shared(visit, *place.block, place.offset, operand.bytes);
  if (operand.overwrites) visit.forget_unwritten();
  core_.checker.conclude_shared(visit, *place.block, stores_same_bytes(operand, place.bytes()));
  thread.stored_since_fence |= writes;
  if (!writes)
    thread.warp->loads.load(thread.lane(), thread.knowledge.now.step, thread.warp->meetings);
  if (place.block != thread.block) {
    check_started(thread, place, site);
    note_visitor(*place.block,
                 {thread.knowledge.now, thread.at(site), "reaches into the shared memory of"});
  }
}

void AccessChecks::check_written(const Thread& thread, const GlobalMemory::Allocation& allocation,
                                 const MemoryOperand& word, Site site) {
  if (core_.options.checks && allocation.checked &&
      !allocation.is_written(word.address, word.bytes)) {
    core_.checker.report_unwritten(core_.checker.access_by(thread, Agent::kAtomic, false, site),
                                   allocation, word.address);
  }
}

bool AccessChecks::knows_previous_kernels_ended(const Knowledge& knowledge,
                                                const Cluster& cluster) const {
  return !core_.turn.overlaps() || knowledge.seen->at(cluster.previous_kernels) > 0;
}

void AccessChecks::check_other_work(u64 address, u64 bytes, Touch how, const Knowledge& knowledge,
                                    const Cluster& cluster, const Culprit& who) {
  if (!core_.findings.wants(ReportKind::kGlobalRace)) return;
  const bool waited = knows_previous_kernels_ended(knowledge, cluster);
  if (std::optional<Report> race = core_.turn.touch(core_.memory, address, bytes, how, waited, who))
    core_.findings.add(*std::move(race));
}

}  // namespace tilepipe::sim
