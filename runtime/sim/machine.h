// One simulated launch. It runs each thread of the kernel on a fiber, and answers the instruction
// seam at the level of the hardware: real descriptors, real swizzled addresses, and asynchronous
// operations that complete at some later step. Of pipelines it knows only the names it is given.
//
// Each machine_*.cc file holds one unit of it.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include <tilepipe/runtime/device/architecture.h>
#include <tilepipe/runtime/isa/simulator.h>
#include <tilepipe/runtime/sim/findings.h>
#include <tilepipe/runtime/sim/global_memory.h>
#include <tilepipe/runtime/sim/launch.h>
#include <tilepipe/runtime/sim/profiler.h>
#include <tilepipe/runtime/sim/race_checker.h>
#include <tilepipe/runtime/sim/scheduler.h>
#include <tilepipe/runtime/sim/seam.h>
#include <tilepipe/runtime/sim/state.h>
#include <tilepipe/runtime/sim/stream_order.h>
#include <tilepipe/runtime/sim/tensor_memory.h>
#include <tilepipe/runtime/sim/timeline.h>
#include <tilepipe/runtime/sim/tma_box.h>
#include <tilepipe/runtime/sim/worker_pool.h>

namespace tilepipe::sim {

// What a launch runs on.
struct Surroundings {
  const detail::Architecture& architecture;
  const DeviceOptions& options;
  GlobalMemory& memory;
  FiberPool& fibers;
  StreamOrder::Turn& turn;
  Timeline* timeline = nullptr;  // These are filled, if given.
  Profile* profile = nullptr;
};

class Machine {
 public:
  Machine(const Launch& launch, const Surroundings& surroundings);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine();

  absl::Status run();

 private:
  friend class Seam;
  using AtomicOp = isa::detail::AtomicOp;
  using BarrierUpdate = isa::detail::BarrierUpdate;
  using MatrixMove = isa::detail::MatrixMove;
  using MemoryOperand = isa::detail::MemoryOperand;
  using MmaOperands = isa::detail::MmaOperands;
  using TensorCopy = isa::detail::TensorCopy;
  struct SharedPlace {
    Block* block;
    u32 offset;

    u8* bytes() const { return &block->smem[offset - kSmemStart]; }
  };
  struct Copy;
  struct Fault {};

  // machine.cc: blocks from start to end, and what all units share.
  const isa::detail::ThreadPlace& place() { return current().place; }
  void name_role(const char* name) { current().role = name; }
  void allow_unwritten_loads() { current().may_load_unwritten = true; }
  void out_of_bounds(const char* sentence, Site site);
  void misuse(const char* sentence, Site site);
  void require_feature(bool detail::Architecture::* feature, const char* name, Site site);
  Thread& current() { return scheduler_.current(); }
  bool start_next_cluster();
  bool build_block(Cluster& cluster, int rank);
  void retire_finished_clusters();
  void release_fibers(Cluster& cluster);
  static void thread_main(void* thread);
  void exit_thread(Thread& thread);
  void exit_block(Block& block);
  void note_visitor(Block& block, const Block::Visitor& visitor);
  void report_early_exit(const Block& block, const Block::Visitor& visitor);
  void sleep(Thread& thread, Thread::State state, Site site);
  void learn(Thread& thread, const SharedClock& clock);
  void learn(Thread& thread, u32 actor, u32 step);
  void note(ReportKind kind, const std::string& headline, const Culprit& who,
            const std::string& did, const std::string& advice = "");
  // Notes a fault that the thread cannot go past, and throws `Fault`.
  [[noreturn]] void fail(ReportKind kind, const std::string& headline, const Culprit& who,
                         const std::string& did, const std::string& advice = "");
  // Leaves the running thread for good, once the scheduler is halted.
  [[noreturn]] void stop();
  void trace(const Thread& thread, Timeline::Activity activity, u64 begin, u64 end,
             absl::FunctionRef<std::string()> name, const std::string& supplier = "");
  void wait_until(Thread& thread, u64 time, absl::FunctionRef<std::string()> name,
                  const char* supplier);

  // machine_streams.cc
  void launch_dependents();
  void wait_for_previous_kernels();
  bool knows_previous_kernels_ended(const Knowledge& knowledge, const Cluster& cluster) const;
  void check_other_work(u64 address, u64 bytes, Touch how, const Knowledge& knowledge,
                        const Cluster& cluster, const Culprit& who);

  // machine_memory.cc
  u32 shared_address(const void* member_of_smem, Site site);
  void* shared_object(u32 address);
  u32 map_to_block(u32 address, int rank, Site site);
  void load(const MemoryOperand& from, void* value, Site site);
  void store(const MemoryOperand& to, const void* value, Site site);
  u32 atomic(AtomicOp op, u64 address, u32 value, Site site);
  u64 atomic_update(u64 address, u32 bytes, isa::detail::AtomicUpdate update, u64 operand,
                    Site site);
  void move_matrices(const MatrixMove& move, Site site);
  void fence_proxy_async();
  void assume_loads_over() { drain_loads(current()); }
  static void drain_loads(Thread& thread);
  u32 open_lease(Site site);
  void close_lease(u32 lease, Site site);
  SharedPlace locate(const Thread& thread, u32 address, u32 bytes, u32 alignment, Site site);
  const GlobalMemory::Allocation& locate_global(const Thread& thread, u64 address, u64 bytes,
                                                u32 alignment, Site site);
  u8* access(Thread& thread, const MemoryOperand& operand, Agent agent, bool writes, Site site);
  u64 modify(const MemoryOperand& word, isa::detail::AtomicUpdate update, u64 operand, Site site);
  void check_lease(const Thread& thread, u32 lease, Site site);
  void refuse_overwriting_barriers(const Thread& thread, SharedPlace place, u32 bytes, Site site);
  void check_started(const Thread& thread, const Block& peer, Site site);
  void note_load(Thread& thread, u64 address, Site site);

  // machine_collectives.cc
  void sync_warp(Site site);
  bool elect(Site site);
  u32 active_lanes(Site site);
  u32 shuffle(u32 value, int source_lane, Site site);
  void named_barrier(int id, int threads, bool wait, Site site);
  void cluster_arrive(bool relaxed, Site site);
  void cluster_wait(Site site);
  void set_max_registers(int count, bool grow, Site site);
  // Blocks until the whole warp has come, and then `action` runs once and must see to its waking.
  void gather(Collective collective, Site site, void* operands, absl::FunctionRef<void()> action);
  void complete_gather(Warp& warp);
  void check_round(const Thread& thread, NamedBarrier& barrier, Site site);
  void complete_named_barrier(Block& block, NamedBarrier& barrier);
  void complete_cluster_barrier(Cluster& cluster);
  void grant_registers(Block& block);
  static void hold(Warp& warp, Thread::State state);

  // machine_mbarrier.cc
  void mbarrier_init(u32 address, u32 count, Site site);
  void mbarrier_update(u32 address, const BarrierUpdate& update, Site site);
  bool mbarrier_wait(u32 address, u32 parity, bool block, Site site);
  void fence_mbarrier_init();
  void name_barrier(u32 address, const isa::BarrierName& name);
  Barrier& find_barrier(const Thread& thread, u32 address, Site site);
  void update_barrier(Barrier& barrier, const BarrierUpdate& update, const Knowledge& knowledge,
                      const Culprit& who, u64 time);
  void deliver(Barrier& barrier, u32 bytes, const Knowledge& issuer, const Culprit& who, u64 time);
  void check_reload(Barrier& barrier, u32 offset, Site site);
  void complete_phase_if_due(Barrier& barrier);
  void check_passes(Barrier& barrier);
  void pass(Thread& thread, Barrier& barrier, u32 parity, Site site);
  void report_skipped_phase(const Barrier& barrier, const Barrier::Pass& wait);
  // "'operands.full' of stage 2 in block 0"
  static std::string title_of(const Barrier& barrier);
  static Report::Barrier state_of(const Barrier& barrier, u32 parity);
  static Report byte_count_report(const Barrier& barrier, i64 expected, i64 delivered);

  // machine_tma.cc
  void tma_load(const TensorCopy& copy, Site site);
  void tma_store(const TensorCopy& copy, Site site);
  void tma_store_commit();
  void tma_store_wait(int pending, bool source_only, Site site);
  std::shared_ptr<Copy> begin_copy(const TensorCopy& copy, bool is_store, Site site);
  TensorMapSpec checked_map(const TensorCopy& copy, bool is_store, Site site);
  void land_load(const Copy& copy, Barrier& barrier, bool records_source);
  void record_shared(const Copy& copy, Block& block, Moment done);
  void record_global(const Copy& copy, const Cluster& cluster, Moment done, bool reduces);
  Thread::StoreQueue& store_queue();

  // machine_mma.cc
  void wgmma_fence(Site site);
  void wgmma(const MmaOperands& operands, Site site);
  void wgmma_commit(Site site);
  void wgmma_wait(int pending, Site site);
  void mma(const MmaOperands& operands, Site site);
  void touched_in_flight(const isa::detail::RegisterState& state, bool dying, Site site);
  void check_instruction(std::span<const MmaOperands> threads, const Culprit& who);
  void issue_wgmma(Warpgroup& warpgroup, Site site);
  void take_registers(const MmaOperands& operands, const Culprit& who);
  void read_operands(Warpgroup& warpgroup, const MmaOperands& operands, Site site);
  void start_next_group(Block& block, Warpgroup& warpgroup);
  void retire_groups(Warp& warp);

  // machine_tensor_memory.cc
  void tcgen05_alloc(u32 result, int columns, Site site);
  void tcgen05_relinquish(Site site);
  void tcgen05_dealloc(u32 address, int columns, Site site);
  void tcgen05_move(const isa::detail::TmemMove& move, Site site);
  void tcgen05_wait(bool stores, Site site);
  void tcgen05_fence_before(Site site);
  void tcgen05_fence_after(Site site);
  // Of the running thread's block.
  TensorMemory& tensor_memory(Site site);
  static TensorMemory::Queue& tensor_queue(Block& block, const TensorMemory::QueueKey& key);
  // `gather` for an instruction whose `operands` must be the same in every lane.
  void gather_for_tensor_memory(u64 operands, u32* registers, Site site,
                                absl::FunctionRef<void()> action);
  // What an access by this thread is ordered after, or without `fenced` would be with the fences.
  // An MMA gives its `accumulator`.
  static Knowledge tensor_knowledge(const Thread& thread, bool fenced,
                                    std::optional<u64> accumulator);
  void access_tensor_memory(std::span<const Thread> threads, const Access& access,
                            const TmemRegions& regions, Site site,
                            std::optional<u64> accumulator = std::nullopt);
  void grant_tensor_memory(TensorMemory& memory);
  void report_tensor_memory_leak(const Block& block);

  // machine_tcgen05.cc
  void tcgen05_cp(u32 to, u64 from, u32 lease, Site site);
  void tcgen05_mma(const isa::detail::Tcgen05Mma& mma, Site site);
  void tcgen05_commit(u32 address, Site site);
  Access begin_tensor_work(Agent agent, u64 accumulator, Site site);
  void read_by_descriptor(u64 descriptor, std::span<const u32> pieces, u32 piece_bytes,
                          const Access& access, Site site);
  void post_tensor_work(TensorMemory& memory, std::function<void()> work);

  // machine_stuck.cc
  void report_stuck();
  static Report::Line describe_stuck(const Thread& thread, int threads);
  bool report_divergence(const Warp& warp);

  const Launch& launch_;
  std::unique_ptr<KernelBody> body_;
  const detail::Architecture& architecture_;
  const DeviceOptions& options_;
  Seam seam_{*this};
  BlockShape shape_;
  u32 smem_bytes_;
  int resident_clusters_;  // How many the SMs hold at once.
  GlobalMemory& memory_;
  FiberPool& fibers_;
  StreamOrder::Turn& turn_;
  Timeline* timeline_;
  Profile* profile_;
  Scheduler scheduler_;
  Findings findings_;
  RaceChecker checker_;
  ClockJoiner joiner_;
  std::optional<Profiler> profiler_;          // For a timeline or a profile.
  absl::flat_hash_map<u64, Clock> released_;  // What an acquire of each global address learns.

  std::vector<std::unique_ptr<Cluster>> resident_;
  std::vector<u32> wave_;  // The clusters that may start next, in the seed's order.
  u32 clusters_queued_ = 0;
  int blocks_ended_ = 0;
  bool holds_dependents_ = false;  // Some block releases them only after its own wait.
  u64 nanoseconds_ = 0;            // The global timer, which runs only while all threads wait.
  absl::Status host_failure_;
  // Last, so that no job outlives the stacks that it writes.
  std::optional<WorkerPool> workers_;
};

}  // namespace tilepipe::sim
