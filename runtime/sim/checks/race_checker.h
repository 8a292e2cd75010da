// Checks each access against the history of its bytes, and words what it finds.
#pragma once

#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <tilepipe/runtime/sim/checks/findings.h>
#include <tilepipe/runtime/sim/checks/global_fences.h>
#include <tilepipe/runtime/sim/checks/history.h>
#include <tilepipe/runtime/sim/core/global_memory.h>
#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

class RaceChecker {
 public:
  RaceChecker(Findings& findings, BlockShape shape, const GlobalMemory& memory)
      : findings_(findings), shape_(shape), memory_(memory) {}

  // An access that `thread` begins now. One through the async proxy then sets `done`.
  Access access_by(const Thread& thread, Agent agent, bool writes, Site site);
  History::Visit visit(const Access& access, std::span<const Knowledge> witnesses) {
    return {history_, access, witnesses, findings_.is_foreign()};
  }

  static void touch_shared(History::Visit& visit, Block& block, u32 offset, u32 bytes) {
    visit.touch(block.cells[(offset - kSmemStart) / kCellBytes], byte_mask(offset, bytes), offset);
  }
  void touch_global(History::Visit& visit, u64 address, u64 bytes);

  // After the last touch. `same_bytes`: an ordinary store writes what is there already.
  void conclude_shared(const History::Visit& visit, Block& block, bool same_bytes = false);
  void conclude_global(const History::Visit& visit, bool same_bytes = false);
  // `unfenced` is what the thread would know with every tcgen05 fence, and `relaxed` what it would
  // if no cluster barrier were relaxed. Both matter only where the visit has a race.
  void conclude_tensor(const History::Visit& visit, const Knowledge& unfenced,
                       const SharedClock& relaxed);
  // Of the first unwritten byte from `address` on, which must be in the buffer.
  void report_unwritten(const Access& read, const GlobalMemory::Allocation& buffer, u64 address);

  void fence_global(Thread& thread) { global_fences_.add(thread.knowledge); }
  // The cluster has released something to global memory.
  void published(u32 cluster) { publishers_.insert(cluster); }
  // Between two steps. False, with a report, once the history outgrows its budget.
  bool tidy(std::span<const std::unique_ptr<Cluster>> resident);

 private:
  static constexpr u64 kPageCells = 256;
  using Page = std::array<Cell, kPageCells>;

  Culprit culprit_of(const Access& access) const;
  Report::Line describe(const Access& access, const char* memory, const char* more = "") const;
  // Whether to word a report of these accesses. With an `excuse` it is a warning.
  bool wants(ReportKind kind, const char* excuse, const Access& earlier, const Access& later);
  void add(Report report, const char* excuse);
  void report_race(const History::Visit& visit, const Access& earlier, ReportKind kind,
                   const char* excuse, Report::Place place);
  void check_proxy_fences(const History::Visit& visit, Block& block);
  void report_unwritten(const Access& read, const char* memory, Report::Place place);

  Findings& findings_;
  BlockShape shape_;
  const GlobalMemory& memory_;
  History history_;
  GlobalFences global_fences_;
  size_t compacted_size_ = 0;
  absl::flat_hash_map<u64, std::unique_ptr<Page>> pages_;
  std::pair<u64, Page*> recent_page_{};
  absl::flat_hash_set<u32> publishers_;
  std::vector<std::pair<const char*, Site>> origins_;
  absl::flat_hash_map<std::tuple<const void*, const void*, int>, u32> origin_ids_;
};

}  // namespace tilepipe::sim
