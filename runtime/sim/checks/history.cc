#include <algorithm>
#include <bit>
#include <tuple>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <tilepipe/runtime/sim/checks/history.h>

namespace tilepipe::sim {
namespace {

constexpr u16 kWholeCell = 0xffff;
// No buffer lies below this. Global memory has its own record of what has been written.
constexpr u64 kSharedAddresses = 1 << 20;

u64 first_byte(u64 start, int mask) { return start + std::countr_zero(static_cast<u16>(mask)); }

bool same_actor(const Access& a, const Access& b) {
  return a.done.cluster == b.done.cluster && a.done.actor == b.done.actor;
}

}  // namespace

u32 History::push(const Access& access, u16 mask, u32 next) {
  const bool atomic_next = nodes_[next].access.is_atomic();
  nodes_.push_back({access, next, atomic_next ? nodes_[next].next_plain : next, mask});
  return static_cast<u32>(nodes_.size() - 1);
}

// The list without the bytes of `mask`. The part that has none of them is shared, not copied.
u32 History::without(u32 list, u16 mask) {
  absl::InlinedVector<u32, 16> changed;
  size_t length = 0;
  u32 result = list;
  for (u32 at = list; at != 0; at = nodes_[at].next) {
    changed.push_back(at);
    if ((nodes_[at].mask & mask) == 0) continue;
    length = changed.size();
    result = nodes_[at].next;
  }
  while (length > 0) {
    const Node node = nodes_[changed[--length]];
    if (const auto rest = static_cast<u16>(node.mask & ~mask))
      result = push(node.access, rest, result);
  }
  return result;
}

bool History::Visit::ordered(const Access& earlier) const {
  return all_know(witnesses_, earlier.done);
}

// Returns the bytes that the list covers.
u16 History::Visit::check(u32 list, u16 mask, u64 start, bool needs_cover) {
  u16 covered = 0;
  const bool atomic = access_.is_atomic();
  for (u32 at = list; at != 0;) {
    const Node& node = history_.nodes_[at];
    const Access& earlier = node.access;
    at = atomic ? node.next_plain : node.next;
    if ((node.mask & mask) == 0) continue;
    covered |= node.mask;
    if (atomic && earlier.is_atomic()) continue;
    const auto overlap = [&] { return Overlap{earlier, first_byte(start, node.mask & mask)}; };
    if (!ordered(earlier) || access_.agent == Agent::kNonCoherent ||
        earlier.agent == Agent::kNonCoherent) {
      if (races_.empty() || all_races_) races_.push_back(overlap());
    } else if (access_.is_async() && earlier.writes && !earlier.is_async()) {
      earlier_stores_.push_back(overlap());
    } else if (access_.agent == Agent::kTmaLoad && !earlier.is_async()) {
      earlier_loads_.push_back(overlap());
    }
  }
  // The walk above has skipped other atomics, which may be all that has written these bytes.
  for (u32 at = atomic && needs_cover ? list : 0; at != 0 && (mask & ~covered) != 0;
       at = history_.nodes_[at].next)
    covered |= history_.nodes_[at].mask;
  return covered;
}

// A read that is ordered before this one is covered by it from now on.
u32 History::Visit::with_read(u32 reads, u16 mask) {
  while (reads != 0) {
    const Node& head = history_.nodes_[reads];
    const bool covered = (head.mask & ~mask) == 0 && head.access.agent == access_.agent &&
                         (same_actor(head.access, access_) || ordered(head.access));
    if (!covered) break;
    reads = head.next;
  }
  return history_.push(access_, mask, reads);
}

void History::Visit::work_out(Cell cell, u16 mask, u64 start) {
  const bool same_mask = mask == mask_;
  if (!same_mask || cell.writes != before_.writes) {
    const u16 written = check(cell.writes, mask, start, start < kSharedAddresses);
    if ((!access_.writes || access_.is_atomic()) && (mask & ~written) != 0 && !unwritten_)
      unwritten_ = first_byte(start, mask & ~written);
  }
  const bool same_reads = same_mask && cell.reads == before_.reads;
  if (!access_.writes) {
    after_ = {cell.writes, same_reads ? after_.reads : with_read(cell.reads, mask)};
  } else {
    if (!same_reads) check(cell.reads, mask, start, false);
    if (access_.is_atomic()) {
      // Atomics do not race with each other, so this one cannot stand for the accesses before it.
      after_ = {history_.push(access_, mask, cell.writes), cell.reads};
    } else if (mask == kWholeCell) {
      if (whole_write_ == 0) whole_write_ = history_.push(access_, mask, 0);
      after_ = {whole_write_, 0};
    } else {
      after_ = {history_.push(access_, mask, history_.without(cell.writes, mask)),
                history_.without(cell.reads, mask)};
    }
  }
  before_ = cell;
  mask_ = mask;
}

class History::Compactor {
 public:
  Compactor(const History& from, absl::FunctionRef<bool(u32)> is_closed)
      : from_(from), is_closed_(is_closed), moved_(from.size()) {}

  u32 move(u32 list) {
    if (list != 0 && moved_[list] == 0) moved_[list] = copy(needed(list));
    return moved_[list];
  }
  History take() { return std::move(to_); }

 private:
  // The latest access of each actor, and one that stands for all closed clusters: nothing can ever
  // be ordered after any of those.
  std::span<const Node* const> needed(u32 list) {
    kept_.clear();
    actors_.clear();
    u16 closed_bytes = 0;
    for (u32 at = list; at != 0; at = from_.nodes_[at].next) {
      const Node& node = from_.nodes_[at];
      const Moment done = node.access.done;
      if (is_closed_(done.cluster) && !node.access.is_atomic()) {
        if ((node.mask & ~closed_bytes) != 0) kept_.push_back(&node);
        closed_bytes |= node.mask;
      } else if (actors_.emplace(done.cluster, done.actor, node.mask, node.access.agent).second) {
        kept_.push_back(&node);
      }
    }
    return kept_;
  }

  u32 copy(std::span<const Node* const> nodes) {
    u32 list = 0;
    for (size_t i = nodes.size(); i-- > 0;) {
      const Node& node = *nodes[i];
      const Access& access = node.access;
      if (!is_closed_(access.done.cluster)) {
        list = to_.push(access, node.mask, list);
        continue;
      }
      // Warps are kept apart only so that a report can still name them.
      u32& shared = closed_[{access.done.cluster, access.thread / 32, access.origin, node.mask,
                             access.writes, list}];
      if (shared == 0) shared = to_.push(access, node.mask, list);
      Access& kept = to_.nodes_[shared].access;
      if (access.for_warp || access.thread != kept.thread) kept.for_warp = true;
      list = shared;
    }
    return list;
  }

  const History& from_;
  absl::FunctionRef<bool(u32)> is_closed_;
  History to_;
  std::vector<u32> moved_;
  std::vector<const Node*> kept_;
  absl::flat_hash_set<std::tuple<u32, u32, u16, Agent>> actors_;
  absl::flat_hash_map<std::tuple<u32, int, u32, u16, bool, u32>, u32> closed_;
};

void History::compact(absl::FunctionRef<void(CellVisitor)> for_each_cell,
                      absl::FunctionRef<bool(u32)> is_closed) {
  Compactor compactor(*this, is_closed);
  for_each_cell([&](std::span<Cell> cells) {
    for (Cell& cell : cells) cell = {compactor.move(cell.writes), compactor.move(cell.reads)};
  });
  *this = compactor.take();
}

}  // namespace tilepipe::sim
