// The simulated hardware's state, from a thread up to a cluster.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <tilepipe/runtime/isa/simulator.h>
#include <tilepipe/runtime/sim/checks/clock.h>
#include <tilepipe/runtime/sim/checks/global_fences.h>
#include <tilepipe/runtime/sim/checks/history.h>
#include <tilepipe/runtime/sim/checks/load_log.h>
#include <tilepipe/runtime/sim/core/fiber.h>

namespace tilepipe::sim {

// A shared address is the block's rank in its cluster above this many bits of offset. As on the
// card, a kernel's memory starts after 1024 reserved bytes.
inline constexpr u32 kRankShift = 24;
inline constexpr u32 kSmemStart = 1024;
inline constexpr u32 kAllLanes = ~0U;
inline constexpr u8 kDecoyByte = 0xd5;  // Fills `Block::decoy_storage`.

class Machine;
struct Barrier;
struct Block;
struct Cluster;
struct TensorMemory;
struct Warp;

// Who did something, for a report.
struct Culprit {
  const char* role = "";
  int block = 0;
  Site site;
  int warp = -1;  // -1 where it is not known.
  int thread = -1;
};

// The threads that a fence or a strong access is for. The host is no other observer here.
enum class Scope : u8 { kBlock, kCluster, kDevice };
inline constexpr size_t kScopes = 3;

// A collective of some lanes of a warp, each of which gives one value.
struct Exchange {
  u32 members = 0;
  int operation = 0;  // Lanes meet only those that name the same members and operation.
  u32 lanes = 0;      // That have come.
  std::array<u64, kWarpThreads> values{};
};

struct Thread {
  enum class State : u8 {
    kRunning,
    kPolling,  // It keeps reading what nobody is changing.
    kInCollective,
    kAtMbarrier,
    kAtNamedBarrier,
    kAtClusterBarrier,
    kWaitingForRegisters,
    kWaitingForStores,
    kWaitingForCopies,
    kWaitingForWarpgroup,
    kWaitingForMma,
    kWaitingForTensorMemory,
    kExited,
  };

  // A thread's TMA stores, in groups.
  struct StoreQueue {
    u32 read_actor = 0;  // Steps when a group has read its source.
    u32 write_actor = 0;
    u32 committed = 0;
    std::map<u32, int> unfinished;  // Group to stores.
    std::map<u32, u64> end_time;
  };

  // A thread's cp.async copies. A wait and an arrival each cover all up to some point.
  struct CopyQueue {
    struct Mark {
      u32 copies = 0;
      u64 end_time = 0;
    };
    struct Fence {
      u32 copies = 0;  // That the thread knew to have landed.
      u32 step = 0;
    };

    u32 actor = 0;  // Has a step for each copy.
    Mark issued;
    u32 landed = 0;
    std::deque<Mark> groups;  // Their ends, until they are waited for.
    std::vector<Fence> proxy_fences;
  };

  // For each scope, what a relaxed write publishes thanks to a fence before it, and what a later
  // fence will acquire from the relaxed reads so far. Both are in a clock's exported form.
  struct Fences {
    std::array<SharedClock, kScopes> released;
    std::array<Clock, kScopes> pending;
  };

  Machine* machine = nullptr;
  Warp* warp = nullptr;
  Block* block = nullptr;
  isa::detail::ThreadPlace place;
  std::unique_ptr<Fiber> fiber;
  const char* role = "";
  const void* instruction = nullptr;  // Of PTX, which tells more than a line does.

  State state = State::kRunning;
  Site site;                   // Where it last blocked.
  void* operands = nullptr;    // Of the collective that it is in.
  Barrier* barrier = nullptr;  // With `parity`, what it waits for.
  u32 parity = 0;
  u32 tries = 0;  // Waits that do not block, so far.
  int named_barrier = 0;
  u32 cluster_arrivals = 0;
  u32 cluster_waits = 0;
  u64 time = 0;

  Knowledge knowledge;
  SharedClock seen_at_tensor_fence;
  bool may_load_unwritten = false;
  bool stored_since_fence = false;
  std::vector<u32> proxy_fences;    // The steps that began with one.
  std::vector<u32> unfenced_inits;  // Actors of barriers.
  std::vector<u32> fenced_inits;
  absl::InlinedVector<u32, 4> leases;
  std::array<std::pair<u32, Site>, 4> closed_leases{};
  absl::InlinedVector<Site, 4> lease_sites;  // A lease's low byte says at which it was opened.
  u32 leases_opened = 0;
  std::unique_ptr<StoreQueue> stores;
  std::unique_ptr<CopyQueue> copies;
  std::unique_ptr<Fences> fences;
  std::shared_ptr<const Exchange> exchange;  // The last one that it joined.

  // What tells a spin: since it last waited on an mbarrier, its loads and their recent addresses.
  u64 loads = 0;
  absl::flat_hash_set<u64> watched;
  u32 repeats = 0;

  int lane() const { return place.thread % kWarpThreads; }
  Culprit at(Site where) const {
    return {role, place.block, where, place.thread / kWarpThreads, place.thread};
  }
};

struct Barrier {
  // A wait that passed. The next phase may end only after it, or it could have missed its own.
  struct Pass {
    Moment moment;
    Culprit who;
    u32 parity = 0;
    bool stale = false;  // It waited for a phase that the thread knew to be over.
    // The end of the first group of wgmmas that cannot be issued before it. CUTLASS relies on that,
    // and lets one thread release a stage for its warpgroup.
    std::optional<Moment> next_mma = std::nullopt;
  };

  // A warp has acquired a stage, and has yet to signal this phase for it.
  struct Debt {
    const Thread* thread;
    u32 lease;
    Culprit who;
  };

  Block* block = nullptr;
  u32 offset = 0;
  isa::BarrierName name;
  Culprit initialiser;
  // Step 1 is the initialisation, and each completed phase adds one.
  u32 actor = 0;

  i64 expected = 0;
  i64 pending = 0;
  i64 expected_bytes = 0;  // In this phase.
  i64 delivered_bytes = 0;
  u32 completed = 0;
  int holds = 0;  // Arrivals of cp.async whose copies have yet to land.

  i64 last_expected_bytes = 0;  // In the phase before.
  i64 last_delivered_bytes = 0;
  Culprit last_arrival;
  std::optional<Culprit> last_expect;
  std::optional<Culprit> last_copy;
  ClockCollector arrivals;
  SharedClock phase_clock;
  std::vector<Pass> passes;
  std::vector<Debt> debts;
  std::vector<std::pair<Moment, Culprit>> holders;  // All such arrivals in this phase.
  // The latest TMA load to each offset, with the phases that its issuer knew to be over.
  absl::flat_hash_map<u32, std::pair<u32, Culprit>> loads;
  std::vector<Thread*> waiters;
  u64 arrival_time = 0;
  u64 phase_time = 0;
};

// The MMAs between two commits of a warpgroup.
struct MmaGroup {
  struct Instruction {
    std::array<isa::detail::MmaOperands, kWarpgroupThreads> threads;
    std::vector<u32> a_fragments;  // [thread][4], where A is in registers.
  };

  std::vector<std::unique_ptr<Instruction>> instructions;
  u32 number = 0;  // From 1.
  int retired_warps = 0;
  u64 end_time = 0;
  std::future<void> arithmetic;
};

struct Warpgroup {
  u32 actor = 0;  // Steps when a group of MMAs is over.
  std::vector<Warp*> at_mma;
  MmaGroup open;
  std::deque<MmaGroup> committed;  // Until all four warps have waited for them.
  u32 commits = 0;
  u32 finished = 0;
  bool running = false;
  std::vector<Warp*> waiters;

  MmaGroup& group(u32 number) { return committed[number - committed.front().number]; }
};

enum class Collective : u8 {
  kSyncWarp,
  kBlockBarrier,
  kClusterBarrier,
  kShuffle,  // From here on, no lane may have returned.
  kElect,
  kVoteOrReduce,
  kMatrixMove,  // From here on, all lanes must be at one instruction.
  kTranspose,
  kMma,
  kSetRegisters,
  kWgmmaFence,
  kWgmma,
  kWgmmaCommit,
  kWgmmaWait,
  kTensorMemory,
};

struct Warp {
  // A cp.async that is under way.
  struct Copy {
    Thread* thread;
    u8* to;
    const u8* from;
    u32 bytes;
    u32 source_bytes;  // Zeros follow them.
  };

  Block* block = nullptr;
  Warpgroup* group = nullptr;
  std::span<Thread> threads;
  int index = 0;
  u32 live = 0;  // Lanes as bits.
  u32 ready = 0;
  bool queued = false;

  u32 gathered = 0;
  Collective collective = Collective::kSyncWarp;
  const absl::FunctionRef<void()>* action = nullptr;  // On the stack of a gathered lane.
  u32 meetings = 0;                                   // Collectives so far.
  u32 converging = 0;                                 // Lanes that ask which others are with them.
  std::vector<std::shared_ptr<Exchange>> exchanges;   // That wait for lanes.
  u32 votes = 0;              // Lanes that bring a true predicate to a barrier.
  std::pair<int, int> tally;  // Those of its last barrier, and all the threads there.
  LoadLog loads;
  std::vector<Copy> copies;
  std::vector<Barrier*> held_barriers;  // Until those land.

  int registers = 0;
  int wanted_registers = 0;
  u32 mma_commits = 0;
  u32 mma_retired = 0;
  u32 mma_awaited = 0;
  u32 granted_column = 0;  // Of tensor memory.

  Thread& first_of(u32 lanes) const { return threads[static_cast<size_t>(__builtin_ctz(lanes))]; }
  Thread& leader() const { return first_of(live); }
  template <class F> void for_each(u32 lanes, F visit) const {
    for (; lanes != 0; lanes &= lanes - 1) visit(first_of(lanes));
  }
};

struct NamedBarrier {
  struct Arrival {
    Moment moment;
    Culprit who;
  };

  int expected_threads = 0;  // 0 is all that have not returned.
  int arrived_warps = 0;
  std::pair<int, int> tally;
  Culprit first_arrival;
  std::vector<Arrival> arrivals;  // One for each warp.
  std::vector<Arrival> last_round;
  ClockCollector clock;
  u64 time = 0;
  std::vector<Warp*> waiters;
};

struct Block {
  // Work that needs this block's shared memory, which so must end before the block does.
  struct Visitor {
    Moment done;
    Culprit who;
    const char* what = "";
    bool is_own_store = false;
  };

  Cluster* cluster = nullptr;
  int index = 0;
  int rank = 0;
  std::vector<u8> smem;
  // What the kernel's `Smem&` refers to. Nothing should ever be stored there.
  u8* decoy = nullptr;
  std::vector<u8> decoy_storage;
  isa::detail::SmemFinder find_in_smem = nullptr;
  std::vector<Cell> cells;
  std::map<u32, std::unique_ptr<Barrier>> barriers;       // By offset.
  std::vector<std::unique_ptr<Barrier>> former_barriers;  // Work under way may point at them.
  std::array<NamedBarrier, 16> named_barriers;
  std::shared_ptr<TensorMemory> tensor_memory;  // From its first use.

  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::deque<Warpgroup> warpgroups;
  int live_warps = 0;
  int spare_registers = 0;
  bool waited_for_previous = false;  // Some thread has, for the kernels before this one.
  bool released_unwaited = false;    // Some thread let dependents launch before it had.

  ClockCollector exits;
  Culprit last_exit;
  std::map<u32, Visitor> visitors;  // The latest of each actor.
  u64 tma_free_time = 0;
  u64 tensor_free_time = 0;
};

struct SharedPlace {
  Block* block;
  u32 offset;
  u8* bytes() const { return &block->smem[offset - kSmemStart]; }
};

struct Cluster {
  u32 index = 0;
  std::deque<Block> blocks;
  u32 actors = 0;
  int live_warps = 0;
  // Step 1 of this actor is the end of the kernels before this one.
  u32 previous_kernels = 0;
  SharedClock after_previous_kernels;

  // The cluster barrier.
  u32 generation = 0;
  int arrived_warps = 0;
  ClockCollector arrivals;
  SharedClock generation_clock;
  u64 arrival_time = 0;
  u64 generation_time = 0;
  std::vector<Thread*> waiters;
  // For a foreign kernel: what each generation would tell if no arrival were relaxed.
  ClockCollector relaxed_arrivals;
  std::deque<SharedClock> relaxed_clocks;  // The last two.

  GlobalFences proxy_fences;  // For a foreign kernel's shared memory.
  std::optional<Culprit> saw_no_cluster_left;

  // Null if the thread has passed no cluster barrier.
  SharedClock relaxed_clock_of(const Thread& thread) const {
    const size_t since = generation - thread.cluster_waits;
    return thread.cluster_waits == 0 || since >= relaxed_clocks.size()
               ? nullptr
               : relaxed_clocks[relaxed_clocks.size() - 1 - since];
  }
  Thread& thread(u32 actor) {
    const size_t per_block = blocks[0].threads.size();
    return blocks[actor / per_block].threads[actor % per_block];
  }
};

}  // namespace tilepipe::sim
