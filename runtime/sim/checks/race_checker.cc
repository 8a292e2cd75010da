#include <algorithm>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/diagnostics/detail/check_limits.h>
#include <tilepipe/runtime/sim/checks/excuses.h>
#include <tilepipe/runtime/sim/checks/places.h>
#include <tilepipe/runtime/sim/checks/race_checker.h>
#include <tilepipe/runtime/sim/core/tensor_memory_state.h>

namespace tilepipe::sim {
namespace {

constexpr size_t kLeastNodesToCompact = size_t{1} << 20;

constexpr const char* kShared = "shared memory";
constexpr const char* kGlobal = "global memory";
constexpr const char* kTensor = "tensor memory";

// Whether the thread fenced after this store, and the witnesses know it.
bool is_fenced(const Access& store, std::span<const Knowledge> witnesses, Cluster& cluster) {
  if (store.agent == Agent::kCpAsync) {
    const auto& fences = cluster.thread(store.thread).copies->proxy_fences;
    const auto next =
        std::ranges::lower_bound(fences, store.done.step, {}, &Thread::CopyQueue::Fence::copies);
    return next != fences.end() &&
           all_know(witnesses, {store.done.cluster, store.thread, next->step});
  }
  const std::vector<u32>& fences = cluster.thread(store.thread).proxy_fences;
  const auto next = std::ranges::upper_bound(fences, store.done.step);
  return next != fences.end() && all_know(witnesses, {store.done.cluster, store.thread, *next});
}

const char* excuse_for_unwritten(const Access& read) {
  const bool copies = read.agent == Agent::kTmaLoad || read.agent == Agent::kCpAsync ||
                      read.agent == Agent::kTmemCopy;
  return copies ? "A copy of padding does no harm while nothing uses it." : nullptr;
}

}  // namespace

Access RaceChecker::access_by(const Thread& thread, Agent agent, bool writes, Site site) {
  const auto [entry, added] =
      origin_ids_.try_emplace({thread.role, site.file, site.line}, origins_.size());
  if (added) origins_.emplace_back(thread.role, site);
  const Moment now = thread.knowledge.now;
  const Moment done = agent == Agent::kCpAsync
                          ? Moment{now.cluster, thread.copies->actor, thread.copies->issued.copies}
                          : now;
  return {done, now.step, entry->second, static_cast<u16>(now.actor), agent, writes};
}

void RaceChecker::touch_global(History::Visit& visit, u64 address, u64 bytes) {
  for (const u64 end = address + bytes; address < end;) {
    const u64 cell = address / kCellBytes;
    if (recent_page_.second == nullptr || recent_page_.first != cell / kPageCells) {
      std::unique_ptr<Page>& page = pages_[cell / kPageCells];
      if (page == nullptr) page = std::make_unique<Page>();
      recent_page_ = {cell / kPageCells, page.get()};
    }
    const u64 count = std::min(end - address, kCellBytes - address % kCellBytes);
    visit.touch((*recent_page_.second)[cell % kPageCells], byte_mask(address, count), address);
    address += count;
  }
}

Culprit RaceChecker::culprit_of(const Access& access) const {
  const auto& [role, site] = origins_[access.origin];
  const int thread = access.thread % shape_.threads;
  return {role,
          static_cast<int>(access.done.cluster) * shape_.cluster + access.thread / shape_.threads,
          site, thread / kWarpThreads, access.for_warp ? -1 : thread};
}

Report::Line RaceChecker::describe(const Access& access, const char* memory,
                                   const char* more) const {
  const char* means = "";
  switch (access.agent) {
    case Agent::kThread: break;
    case Agent::kNonCoherent: means = " with a non-coherent load"; break;
    case Agent::kAtomic: means = " with an atomic"; break;
    case Agent::kCpAsync: means = " with cp.async"; break;
    case Agent::kTmaLoad: means = " with a TMA load"; break;
    case Agent::kTmaStore: means = " with a TMA store"; break;
    case Agent::kTmaReduce: means = " with a TMA reduction"; break;
    case Agent::kMma: means = " with an MMA"; break;
    case Agent::kTmemCopy: means = " with a copy of scales"; break;
    case Agent::kTmemLoad: means = " with a load"; break;
    case Agent::kTmemStore: means = " with a store"; break;
    case Agent::kTmemFree: return line_of(culprit_of(access), absl::StrFormat("frees %s", memory));
  }
  return line_of(
      culprit_of(access),
      absl::StrFormat("%s %s%s%s", access.writes ? "writes" : "reads", memory, means, more));
}

bool RaceChecker::wants(ReportKind kind, const char* excuse, const Access& earlier,
                        const Access& later) {
  return findings_.wants(kind, excuse == nullptr ? ReportLevel::kError : ReportLevel::kWarning,
                         origins_[earlier.origin].second, origins_[later.origin].second);
}

void RaceChecker::add(Report report, const char* excuse) {
  findings_.add(findings_.excused(std::move(report), excuse));
}

void RaceChecker::report_race(const History::Visit& visit, const Access& earlier, ReportKind kind,
                              const char* excuse, Report::Place place) {
  const char* memory = kind == ReportKind::kGlobalRace ? kGlobal : kShared;
  Report report{.kind = kind,
                .headline = absl::StrFormat("two accesses to the same %s are not ordered", memory),
                .lines = {describe(earlier, memory), describe(visit.access(), memory)},
                .advice = "Put a barrier between them, or wait for the one that the first signals.",
                .place = std::move(place)};
  if (kind == ReportKind::kReleasedUnderMma) {
    report.headline = "a tile is overwritten while an MMA may still be reading it";
    report.advice =
        "Release the stage after the wait that retires the MMA, or on SM100 by a commit, and not "
        "after its issue.";
  } else if (kind == ReportKind::kReusedUnderStore) {
    report.headline = "a buffer is overwritten while a TMA store may still be reading it";
    report.advice =
        "The storing thread must commit and wait for the store, and then tell the writers.";
  } else if (earlier.agent == Agent::kNonCoherent || visit.access().agent == Agent::kNonCoherent) {
    report.headline = "a non-coherent load reads global memory that the same launch writes";
    report.advice = "No barrier makes that safe: use an ordinary load.";
  } else if (earlier.agent == Agent::kCpAsync) {
    report.advice =
        "A barrier alone does not wait for cp.async: first commit and wait for the copy, or give "
        "the mbarrier to isa::cp_async_arrive.";
  } else if (kind == ReportKind::kGlobalRace) {
    report.advice = "Order them with a barrier, or between blocks with st_release and ld_acquire.";
    if (earlier.writes && earlier.is_async())
      report.advice += " TMA has written only after its issuer's commit and tma_store_wait.";
  }
  add(std::move(report), excuse);
}

void RaceChecker::conclude_shared(const History::Visit& visit, Block& block, bool same_bytes) {
  const Access& access = visit.access();
  for (const Overlap& earlier : visit.races()) {
    const bool same_block = earlier.thread / shape_.threads == access.thread / shape_.threads;
    ReportKind kind = same_block ? ReportKind::kSharedRace : ReportKind::kClusterRace;
    if (!earlier.writes && all_know(visit.witnesses(), earlier.issued())) {
      if (earlier.agent == Agent::kMma || earlier.agent == Agent::kTmemCopy)
        kind = ReportKind::kReleasedUnderMma;
      if (earlier.agent == Agent::kTmaStore) kind = ReportKind::kReusedUnderStore;
    }
    const char* excuse = excuse_for_race(visit, earlier, same_bytes);
    if (excuse == nullptr) excuse = excuse_by_lockstep(visit, earlier, *block.cluster);
    if (excuse == nullptr)
      excuse = excuse_by_relaxed_barrier(
          block.cluster->relaxed_clock_of(block.cluster->thread(access.thread)), earlier.done);
    if (wants(kind, excuse, earlier, access))
      report_race(visit, earlier, kind, excuse,
                  shared_place({&block, static_cast<u32>(earlier.address)}));
  }
  if (!visit.races().empty()) return;
  check_proxy_fences(visit, block);
  if (const std::optional<u64> at = visit.unwritten();
      at && wants(ReportKind::kUninitialized, excuse_for_unwritten(access), access, access))
    report_unwritten(access, kShared, shared_place({&block, static_cast<u32>(*at)}));
}

void RaceChecker::check_proxy_fences(const History::Visit& visit, Block& block) {
  Cluster& cluster = *block.cluster;
  const auto place_of = [&](u64 offset) {
    return shared_place({&block, static_cast<u32>(offset)});
  };
  const Access& access = visit.access();
  for (const Overlap& store : visit.earlier_stores()) {
    // PTX lets the fence stand on the reader's side too.
    const auto has_fenced = [&](const Knowledge& reader) {
      return cluster.proxy_fences.cover(store.done, {&reader, 1});
    };
    const char* excuse =
        access.writes ? "TMA only overwrites it, and a card keeps that order." : nullptr;
    if (is_fenced(store, visit.witnesses(), cluster) ||
        std::ranges::all_of(visit.witnesses(), has_fenced) ||
        !wants(ReportKind::kMissingProxyFence, excuse, store, access))
      continue;
    add({.kind = ReportKind::kMissingProxyFence,
         .headline = "TMA or an MMA may miss an ordinary store to shared memory",
         .lines = {describe(store, kShared, ", and no proxy fence follows"),
                   describe(access, kShared)},
         .advice =
             store.agent == Agent::kCpAsync
                 ? "Each copying thread must wait for its copies, and then call "
                   "isa::fence_proxy_async() before the barrier."
                 : "Each storing thread must call isa::fence_proxy_async() before the barrier.",
         .place = place_of(store.address)},
        excuse);
  }
  for (const Overlap& load : visit.earlier_loads()) {
    const Thread& loader = cluster.thread(load.thread);
    const char* excuse = "That is safe only if the loaded value is used before the signal.";
    if (loader.warp->loads.is_over(loader.lane(), load.done, visit.witnesses()) ||
        cluster.proxy_fences.cover(load.done, visit.witnesses()) ||
        !wants(ReportKind::kMissingProxyFence, excuse, load, access))
      continue;
    add({.kind = ReportKind::kMissingProxyFence,
         .headline = "TMA may overtake an ordinary load from shared memory",
         .lines = {describe(load, kShared, ", and no proxy fence follows"),
                   describe(access, kShared)},
         .advice = "The loading warp must call isa::fence_proxy_async() before it "
                   "signals, as a stage's release() does.",
         .place = place_of(load.address)},
        excuse);
  }
}

void RaceChecker::conclude_global(const History::Visit& visit, bool same_bytes) {
  for (const Overlap& earlier : visit.races()) {
    const char* excuse = excuse_for_race(visit, earlier, same_bytes);
    if (wants(ReportKind::kGlobalRace, excuse, earlier, visit.access()))
      report_race(visit, earlier, ReportKind::kGlobalRace, excuse,
                  global_place(memory_, earlier.address));
  }
  if (!visit.races().empty()) return;
  for (const Overlap& store : visit.earlier_stores()) {
    if (global_fences_.cover(store.done, visit.witnesses()) ||
        !wants(ReportKind::kMissingProxyFence, nullptr, store, visit.access()))
      continue;
    findings_.add({.kind = ReportKind::kMissingProxyFence,
                   .headline = "TMA may miss an ordinary store to global memory",
                   .lines = {describe(store, kGlobal, ", and no proxy fence follows"),
                             describe(visit.access(), kGlobal)},
                   .advice = "Call isa::fence_proxy_async_global() between them: after the store "
                             "and before its signal, or after the wait and before the copy.",
                   .place = global_place(memory_, store.address)});
  }
}

void RaceChecker::conclude_tensor(const History::Visit& visit, const Knowledge& unfenced,
                                  const SharedClock& relaxed) {
  const Access& access = visit.access();
  for (const Overlap& earlier : visit.races()) {
    const bool lacks_fence = unfenced.knows(earlier.done);
    const ReportKind kind =
        lacks_fence ? ReportKind::kMissingTensorFence : ReportKind::kTensorMemoryRace;
    const char* excuse =
        lacks_fence
            ? "PTX asks for tcgen05.fence on both sides of it, which Triton and CUTLASS leave out."
            : excuse_for_race(visit, earlier, false);
    if (excuse == nullptr && earlier.agent == Agent::kTmemLoad && unfenced.knows(earlier.issued()))
      excuse =
          "No tcgen05.wait::ld precedes the signal. That is safe only if the loaded values are "
          "used before it.";
    if (excuse == nullptr)
      excuse = excuse_by_relaxed_barrier(
          relaxed, earlier.agent == Agent::kTmemLoad ? earlier.issued() : earlier.done);
    if (!wants(kind, excuse, earlier, access)) continue;
    Report report{.kind = kind,
                  .headline = "two accesses to the same tensor memory are not ordered",
                  .lines = {describe(earlier, kTensor), describe(access, kTensor)},
                  .advice =
                      "An MMA or a copy is over when its commit has arrived, and a load or a store "
                      "after its wait. Only then may a barrier hand the columns on.",
                  .place = tensor_place(earlier.address)};
    if (lacks_fence) {
      report.headline = "a barrier alone does not order two accesses to tensor memory";
      report.advice =
          "Call isa::tcgen05_fence_before_thread_sync() before the arrival, and "
          "isa::tcgen05_fence_after_thread_sync() after the wait.";
    }
    add(std::move(report), excuse);
  }
  if (const std::optional<u64> at = visit.unwritten();
      at && wants(ReportKind::kUninitialized, nullptr, access, access))
    report_unwritten(access, kTensor, tensor_place(*at));
}

void RaceChecker::report_unwritten(const Access& read, const GlobalMemory::Allocation& buffer,
                                   u64 address) {
  if (!wants(ReportKind::kUninitialized, excuse_for_unwritten(read), read, read)) return;
  while (buffer.is_written(address, 1)) ++address;
  report_unwritten(read, kGlobal, global_place(memory_, address));
}

void RaceChecker::report_unwritten(const Access& read, const char* memory, Report::Place place) {
  add({.kind = ReportKind::kUninitialized,
       .headline = absl::StrFormat("a read of %s that nothing has written", memory),
       .lines = {describe(read, memory)},
       .place = std::move(place)},
      excuse_for_unwritten(read));
}

bool RaceChecker::tidy(std::span<const std::unique_ptr<Cluster>> resident) {
  if (history_.size() > std::max(kLeastNodesToCompact, 2 * compacted_size_)) {
    absl::flat_hash_set<u32> open = publishers_;
    for (const auto& cluster : resident) open.insert(cluster->index);
    history_.compact(
        [&](History::CellVisitor visit) {
          for (const auto& [index, page] : pages_) visit(*page);
          for (const auto& cluster : resident) {
            for (Block& block : cluster->blocks) {
              visit(block.cells);
              if (block.tensor_memory != nullptr) visit(block.tensor_memory->cells);
            }
          }
        },
        [&](u32 cluster) { return !open.contains(cluster); });
    compacted_size_ = history_.size();
  }
  if (compacted_size_ <= tilepipe::detail::kMaxCheckedAccesses &&
      pages_.size() * kPageCells * kCellBytes <= tilepipe::detail::kMaxCheckedBytes) {
    return true;
  }
  findings_.add(tilepipe::detail::too_large_to_check());
  return false;
}

}  // namespace tilepipe::sim
