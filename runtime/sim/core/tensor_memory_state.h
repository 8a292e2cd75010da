// The state of one block's tensor memory on SM100.
#pragma once

#include <compare>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include <absl/container/inlined_vector.h>

#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

// A rectangle of tensor memory.
struct TmemRegion {
  u32 address = 0;
  u32 lanes = 0;
  u32 columns = 0;
  u32 bytes = 0xf;  // Of each word, as bits.

  u32 lane() const { return address / kTmemLaneStride; }
  u32 column() const { return address % kTmemLaneStride; }
};
using TmemRegions = absl::InlinedVector<TmemRegion, 8>;

struct TensorMemory {
  static constexpr u32 kLeastColumns = 32;  // Of an allocation.
  static constexpr u32 kColumnsPerCell = kCellBytes / 4;

  struct Allocation {
    u32 columns = 0;
    Culprit who;
    Warp* warp = nullptr;
    bool by_pair = false;
  };

  // Operations of one kind that end in order. Their accesses end at steps of `actor`. The actor
  // after it tells a weaker fact, which for loads and stores is that they were waited for, and for
  // the others that a fence followed their issue.
  struct Queue {
    u32 actor = 0;
    u32 issued = 0;
    u32 awaited = 0;
  };
  struct QueueKey {
    Agent agent = Agent::kThread;  // kThread for commits.
    int owner = 0;                 // A warp for loads and stores, else a thread.
    u64 accumulator = 0;           // For MMAs: its address and shape.

    bool is_move() const { return agent == Agent::kTmemLoad || agent == Agent::kTmemStore; }
    bool is_of(const Thread& thread) const {
      return owner == (is_move() ? thread.warp->index : thread.place.thread);
    }
    friend auto operator<=>(const QueueKey&, const QueueKey&) = default;
  };

  std::vector<u32> words = std::vector<u32>(size_t{kTmemLanes} * kTmemColumns);
  std::vector<Cell> cells = std::vector<Cell>(words.size() / kColumnsPerCell);

  std::map<u32, Allocation> allocations;  // By first column.
  std::vector<Allocation> wanted;
  u32 allocation_limit = kTmemColumns;
  std::optional<Culprit> relinquished;

  std::map<QueueKey, Queue> queues;
  // Copies, MMAs and commits that have been issued. One order that the card may choose is this one.
  std::deque<std::function<void()>> work;
  int uncommitted_mmas = 0;
  u64 uncommitted_cycles = 0;

  static size_t index_of(u32 address) {
    return size_t{address / kTmemLaneStride} * kTmemColumns + address % kTmemLaneStride;
  }
  u32& at(u32 address) { return words[index_of(address)]; }
  bool holds(u32 column) const {
    const auto after = allocations.upper_bound(column);
    return after != allocations.begin() &&
           column < std::prev(after)->first + std::prev(after)->second.columns;
  }
};

}  // namespace tilepipe::sim
