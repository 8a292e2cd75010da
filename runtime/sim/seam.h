// The simulator's end of the instruction seam. It passes each call to its unit, and stops the
// unwinding after a fault before it reaches the kernel's frames, whose destructors would signal.
#pragma once

#include <cstdarg>

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/isa/simulator.h>
#include <tilepipe/runtime/sim/units/hardware.h>

namespace tilepipe::sim {

class Seam final : public isa::detail::Simulator {
 public:
  explicit Seam(Hardware& hardware) : hardware_(hardware) {}

  const isa::detail::ThreadPlace& place() override;
  u32 shared_address(const void* member_of_smem, Site site) override;
  void* shared_object(u32 address) override;
  u32 map_to_block(u32 address, int rank, Site site) override;
  void load(const isa::detail::MemoryOperand& from, void* value, Site site) override;
  void store(const isa::detail::MemoryOperand& to, const void* value, Site site) override;
  u32 atomic(isa::detail::AtomicOp op, u64 address, u32 value, Site site) override;
  u64 atomic_update(const isa::detail::MemoryOperand& word, isa::detail::AtomicUpdate update,
                    u64 operand, Site site) override;
  void move_matrices(const isa::detail::MatrixMove& move, Site site) override;
  void sync_warp(Site site) override;
  bool elect(Site site) override;
  u32 shuffle(u32 value, int source_lane, Site site) override;
  u32 across_warp(isa::detail::WarpOp op, u32 value, Site site) override;
  void named_barrier(int id, int threads, bool wait, Site site) override;
  void cluster_arrive(bool relaxed, Site site) override;
  void cluster_wait(Site site) override;
  void set_max_registers(int count, bool grow, Site site) override;
  void launch_dependents() override;
  void wait_for_previous_kernels() override;
  void mbarrier_init(u32 barrier, u32 count, Site site) override;
  void mbarrier_update(u32 barrier, const isa::detail::BarrierUpdate& update, Site site) override;
  bool mbarrier_wait(u32 barrier, u32 parity, bool block, Site site) override;
  void fence_mbarrier_init() override;
  void fence_proxy_async() override;
  void fence_proxy_async_global() override;
  void tma_load(const isa::detail::TensorCopy& copy, Site site) override;
  void tma_store(const isa::detail::TensorCopy& copy, Site site) override;
  void tma_store_commit() override;
  void tma_store_wait(int pending, bool source_only, Site site) override;
  void cp_async(const isa::detail::MemoryOperand& to, u64 from, bool inside, Site site) override;
  void cp_async_commit() override;
  void cp_async_wait(int pending, Site site) override;
  void cp_async_arrive(u32 barrier, Site site) override;
  void wgmma_fence(Site site) override;
  void wgmma(const isa::detail::MmaOperands& operands, Site site) override;
  void wgmma_commit(Site site) override;
  void wgmma_wait(int pending, Site site) override;
  void mma(const isa::detail::MmaOperands& operands, Site site) override;
  void touched_in_flight(const isa::detail::RegisterState& state, bool dying, Site site) override;
  void tcgen05_alloc(u32 result, int columns, int blocks, Site site) override;
  void tcgen05_relinquish(Site site) override;
  void tcgen05_dealloc(u32 address, int columns, Site site) override;
  void tcgen05_move(const isa::detail::TmemMove& move, Site site) override;
  void tcgen05_wait(bool stores, Site site) override;
  void tcgen05_fence_before(Site site) override;
  void tcgen05_fence_after(Site site) override;
  void tcgen05_cp(u32 to, u64 from, u32 lease, int blocks, Site site) override;
  void tcgen05_mma(const isa::detail::Tcgen05Mma& mma, Site site) override;
  void tcgen05_commit(u32 barrier, Site site) override;
  void tcgen05_commit_to_each(u32 barrier, u32 block_mask, Site site) override;
  void try_cancel(u32 answer, u32 barrier, bool to_all, Site site) override;
  int cancelled_block(u64 low, u64 high, Site site) override;
  void print(const char* format, std::va_list values) override;
  void name_role(const char* name) override;
  void name_barrier(u32 barrier, const isa::BarrierName& name) override;
  void allow_unwritten_loads() override;
  void assume_loads_over() override;
  void defer_update(u64 address, u32 bytes, Site site) override;
  u32 open_lease(Site site) override;
  void close_lease(u32 lease, Site site) override;
  void owe_arrival(u32 lease, u32 barrier, Site site) override;
  void out_of_bounds(const char* sentence, Site site) override;
  void misuse(const char* sentence, Site site) override;

  // What only interpreted PTX needs. `use(hardware)` reaches the units directly.
  template <class F> decltype(auto) with_units(F use) {
    try {
      return use(hardware_);
    } catch (const Fault&) {
      // A fiber must not be left from inside a handler.
      hardware_.core.scheduler.halt();
    }
    hardware_.core.stop();
  }
  const Core& core() const { return hardware_.core; }
  Thread& thread();
  bool counts_instructions() const;
  u32 active_lanes(Site site);
  // Lets the other threads run until something changes.
  void yield(Site site);
  u64 global_timer() const;
  [[noreturn]] void fail(ReportKind kind, const char* headline, const char* did, Site site);

 private:
  template <class Unit, class Method, class... Args>
  decltype(auto) call(Unit& unit, Method method, const Args&... args);

  Hardware& hardware_;
};

}  // namespace tilepipe::sim
