// Who last wrote and read each byte of memory.
//
// Every 16 bytes have a cell with two lists: the writes that are still visible, and the reads
// since. Lists are never changed, only replaced, so the thousands of cells under one copy or one
// MMA share their nodes, and checking them costs one comparison each.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <tilepipe/runtime/sim/checks/clock.h>

namespace tilepipe::sim {

inline constexpr u32 kCellBytes = 16;

// The bytes of a cell from `offset` on, as bits.
constexpr u16 byte_mask(u64 offset, u64 bytes) {
  return static_cast<u16>(((1U << bytes) - 1) << offset % kCellBytes);
}

enum class Agent : u8 {
  kThread,
  kNonCoherent,
  kAtomic,
  kCpAsync,
  kTmaLoad,
  kTmaStore,
  kTmaReduce,  // Its side in global memory.
  kMma,
  kTmemCopy,
  kTmemLoad,
  kTmemStore,
  kTmemFree
};

struct Access {
  Moment done;         // Whoever knows this moment knows that the access is over.
  u32 issue_step = 0;  // The step of `thread` at which it began.
  u32 origin = 0;      // Its source line and role.
  u16 thread = 0;      // Within the cluster.
  Agent agent = Agent::kThread;
  bool writes : 1 = false;
  bool for_warp : 1 = false;  // It stands for like accesses by any lane of its thread's warp.

  Moment issued() const { return {done.cluster, thread, issue_step}; }
  // Through the async proxy, which cp.async is not.
  bool is_async() const { return agent >= Agent::kTmaLoad; }
  bool is_atomic() const { return agent == Agent::kAtomic || agent == Agent::kTmaReduce; }
};

// An earlier access, and the first byte that it shares with the present one.
struct Overlap : Access {
  u64 address = 0;
};

struct Cell {
  u32 writes = 0;  // Heads of lists; 0 is the empty list.
  u32 reads = 0;
};

class History {
 public:
  // One access, applied to each cell that it touches.
  class Visit {
   public:
    // An earlier access is ordered before this one if all of `witnesses` know it.
    Visit(History& history, const Access& access, std::span<const Knowledge> witnesses,
          bool all_races)
        : history_(history), access_(access), witnesses_(witnesses), all_races_(all_races) {}

    // `address` is of any byte of the cell.
    void touch(Cell& cell, u16 mask, u64 address) {
      if (cell.writes != before_.writes || cell.reads != before_.reads || mask != mask_)
        work_out(cell, mask, address / kCellBytes * kCellBytes);
      cell = after_;
    }

    const Access& access() const { return access_; }
    std::span<const Knowledge> witnesses() const { return witnesses_; }
    // The earlier accesses that conflict with this one and are not ordered before it: the first, or
    // `all_races`. No order helps a non-coherent load.
    std::span<const Overlap> races() const { return races_; }
    // The first byte that it read and no access in this history wrote.
    std::optional<u64> unwritten() const { return unwritten_; }
    void forget_unwritten() { unwritten_.reset(); }
    // For an asynchronous access: the ordinary stores before it, which each need a proxy fence.
    std::span<const Overlap> earlier_stores() const { return earlier_stores_; }
    // For a TMA load into shared memory: the ordinary loads before it, which must be over.
    std::span<const Overlap> earlier_loads() const { return earlier_loads_; }

   private:
    void work_out(Cell cell, u16 mask, u64 start);
    u16 check(u32 list, u16 mask, u64 start, bool needs_cover);
    bool ordered(const Access& earlier) const;
    u32 with_read(u32 reads, u16 mask);

    History& history_;
    Access access_;
    std::span<const Knowledge> witnesses_;
    bool all_races_;
    Cell before_;
    Cell after_;
    u16 mask_ = 0;
    u32 whole_write_ = 0;
    std::vector<Overlap> races_;
    std::optional<u64> unwritten_;
    absl::InlinedVector<Overlap, 4> earlier_stores_;
    std::vector<Overlap> earlier_loads_;
  };

  size_t size() const { return nodes_.size(); }

  // Drops the nodes that no cell needs. `for_each_cell` must reach every cell. `is_closed` says of
  // a cluster that it has ended and has published nothing, so that its threads need not be told
  // apart any more.
  using CellVisitor = absl::FunctionRef<void(std::span<Cell>)>;
  void compact(absl::FunctionRef<void(CellVisitor)> for_each_cell,
               absl::FunctionRef<bool(u32)> is_closed);

 private:
  struct Node {
    Access access;
    u32 next = 0;
    u32 next_plain = 0;  // Skips atomics, so that a counter costs the same for its last thread.
    u16 mask = 0;
  };
  class Compactor;

  u32 push(const Access& access, u16 mask, u32 next);
  u32 without(u32 list, u16 mask);

  std::deque<Node> nodes_{1};
};

}  // namespace tilepipe::sim
