#include <cstdio>

#include <tilepipe/runtime/sim/seam.h>

namespace tilepipe::sim {

template <class Unit, class Method, class... Args>
decltype(auto) Seam::call(Unit& unit, Method method, const Args&... args) {
  return with_units([&](Hardware& /*all*/) -> decltype(auto) { return (unit.*method)(args...); });
}

const isa::detail::ThreadPlace& Seam::place() { return call(hardware_.core, &Core::place); }
u32 Seam::shared_address(const void* member_of_smem, Site site) {
  return call(hardware_.memory, &MemoryUnit::shared_address, member_of_smem, site);
}
void* Seam::shared_object(u32 address) {
  return call(hardware_.memory, &MemoryUnit::shared_object, address);
}
u32 Seam::map_to_block(u32 address, int rank, Site site) {
  return call(hardware_.memory, &MemoryUnit::map_to_block, address, rank, site);
}
void Seam::load(const isa::detail::MemoryOperand& from, void* value, Site site) {
  call(hardware_.memory, &MemoryUnit::load, from, value, site);
}
void Seam::store(const isa::detail::MemoryOperand& to, const void* value, Site site) {
  call(hardware_.memory, &MemoryUnit::store, to, value, site);
}
u32 Seam::atomic(isa::detail::AtomicOp op, u64 address, u32 value, Site site) {
  return call(hardware_.atomics, &AtomicUnit::atomic, op, address, value, site);
}
u64 Seam::atomic_update(const isa::detail::MemoryOperand& word, isa::detail::AtomicUpdate update,
                        u64 operand, Site site) {
  return call(hardware_.atomics, &AtomicUnit::atomic_update, word, update, operand, site);
}
void Seam::move_matrices(const isa::detail::MatrixMove& move, Site site) {
  call(hardware_.memory, &MemoryUnit::move_matrices, move, site);
}
void Seam::sync_warp(Site site) { call(hardware_.collectives, &CollectiveUnit::sync_warp, site); }
bool Seam::elect(Site site) { return call(hardware_.collectives, &CollectiveUnit::elect, site); }
u32 Seam::shuffle(u32 value, int source_lane, Site site) {
  return call(hardware_.collectives, &CollectiveUnit::shuffle, value, source_lane, site);
}
u32 Seam::across_warp(isa::detail::WarpOp op, u32 value, Site site) {
  return call(hardware_.collectives, &CollectiveUnit::across_warp, op, value, site);
}
void Seam::named_barrier(int id, int threads, bool wait, Site site) {
  call(hardware_.collectives, &CollectiveUnit::named_barrier, id, threads, wait, site);
}
void Seam::cluster_arrive(bool relaxed, Site site) {
  call(hardware_.collectives, &CollectiveUnit::cluster_arrive, relaxed, site);
}
void Seam::cluster_wait(Site site) {
  call(hardware_.collectives, &CollectiveUnit::cluster_wait, site);
}
void Seam::set_max_registers(int count, bool grow, Site site) {
  call(hardware_.collectives, &CollectiveUnit::set_max_registers, count, grow, site);
}
void Seam::launch_dependents() { call(hardware_.collectives, &CollectiveUnit::launch_dependents); }
void Seam::wait_for_previous_kernels() {
  call(hardware_.collectives, &CollectiveUnit::wait_for_previous_kernels);
}
void Seam::mbarrier_init(u32 barrier, u32 count, Site site) {
  call(hardware_.mbarriers, &MbarrierUnit::mbarrier_init, barrier, count, site);
}
void Seam::mbarrier_update(u32 barrier, const isa::detail::BarrierUpdate& update, Site site) {
  call(hardware_.mbarriers, &MbarrierUnit::mbarrier_update, barrier, update, site);
}
bool Seam::mbarrier_wait(u32 barrier, u32 parity, bool block, Site site) {
  return call(hardware_.mbarriers, &MbarrierUnit::mbarrier_wait, barrier, parity, block, site);
}
void Seam::fence_mbarrier_init() { call(hardware_.mbarriers, &MbarrierUnit::fence_mbarrier_init); }
void Seam::fence_proxy_async() { call(hardware_.memory, &MemoryUnit::fence_proxy_async); }
void Seam::fence_proxy_async_global() { call(hardware_.accesses, &AccessChecks::fence_global); }
void Seam::tma_load(const isa::detail::TensorCopy& copy, Site site) {
  call(hardware_.tma, &TmaUnit::tma_load, copy, site);
}
void Seam::tma_store(const isa::detail::TensorCopy& copy, Site site) {
  call(hardware_.tma, &TmaUnit::tma_store, copy, site);
}
void Seam::tma_store_commit() { call(hardware_.tma, &TmaUnit::tma_store_commit); }
void Seam::tma_store_wait(int pending, bool source_only, Site site) {
  call(hardware_.tma, &TmaUnit::tma_store_wait, pending, source_only, site);
}
void Seam::cp_async(const isa::detail::MemoryOperand& to, u64 from, bool inside, Site site) {
  call(hardware_.cp_async, &CpAsyncUnit::cp_async, to, from, inside ? to.bytes : 0, site);
}
void Seam::cp_async_commit() { call(hardware_.cp_async, &CpAsyncUnit::cp_async_commit); }
void Seam::cp_async_wait(int pending, Site site) {
  call(hardware_.cp_async, &CpAsyncUnit::cp_async_wait, pending, site);
}
void Seam::cp_async_arrive(u32 barrier, Site site) {
  call(hardware_.cp_async, &CpAsyncUnit::cp_async_arrive, barrier, site);
}
void Seam::wgmma_fence(Site site) { call(hardware_.mma, &MmaUnit::wgmma_fence, site); }
void Seam::wgmma(const isa::detail::MmaOperands& operands, Site site) {
  call(hardware_.mma, &MmaUnit::wgmma, operands, site);
}
void Seam::wgmma_commit(Site site) { call(hardware_.mma, &MmaUnit::wgmma_commit, site); }
void Seam::wgmma_wait(int pending, Site site) {
  call(hardware_.mma, &MmaUnit::wgmma_wait, pending, site);
}
void Seam::mma(const isa::detail::MmaOperands& operands, Site site) {
  call(hardware_.mma, &MmaUnit::mma, operands, site);
}
void Seam::touched_in_flight(const isa::detail::RegisterState& state, bool dying, Site site) {
  call(hardware_.tensor_checks, &TensorChecks::touched_in_flight, state, dying, site);
}
void Seam::tcgen05_alloc(u32 result, int columns, int blocks, Site site) {
  call(hardware_.tensor_memory_unit, &TensorMemoryUnit::tcgen05_alloc, result, columns, blocks,
       site);
}
void Seam::tcgen05_relinquish(Site site) {
  call(hardware_.tensor_memory_unit, &TensorMemoryUnit::tcgen05_relinquish, site);
}
void Seam::tcgen05_dealloc(u32 address, int columns, Site site) {
  call(hardware_.tensor_memory_unit, &TensorMemoryUnit::tcgen05_dealloc, address, columns, site);
}
void Seam::tcgen05_move(const isa::detail::TmemMove& move, Site site) {
  call(hardware_.tensor_memory_unit, &TensorMemoryUnit::tcgen05_move, move, site);
}
void Seam::tcgen05_wait(bool stores, Site site) {
  call(hardware_.tensor_memory_unit, &TensorMemoryUnit::tcgen05_wait, stores, site);
}
void Seam::tcgen05_fence_before(Site site) {
  call(hardware_.tensor_memory_unit, &TensorMemoryUnit::tcgen05_fence_before, site);
}
void Seam::tcgen05_fence_after(Site site) {
  call(hardware_.tensor_memory_unit, &TensorMemoryUnit::tcgen05_fence_after, site);
}
void Seam::tcgen05_cp(u32 to, u64 from, u32 lease, int blocks, Site site) {
  call(hardware_.tcgen05, &Tcgen05Unit::tcgen05_cp, to, from, lease, blocks, site);
}
void Seam::tcgen05_mma(const isa::detail::Tcgen05Mma& mma, Site site) {
  call(hardware_.tcgen05, &Tcgen05Unit::tcgen05_mma, mma, site);
}
void Seam::tcgen05_commit(u32 barrier, Site site) {
  call(hardware_.tcgen05, &Tcgen05Unit::tcgen05_commit, barrier, site);
}
void Seam::tcgen05_commit_to_each(u32 barrier, u32 block_mask, Site site) {
  call(hardware_.tcgen05, &Tcgen05Unit::commit_to_each, barrier, block_mask, site);
}
void Seam::try_cancel(u32 answer, u32 barrier, bool to_all, Site site) {
  call(hardware_.tma, &TmaUnit::try_cancel, answer, barrier, to_all, site);
}
int Seam::cancelled_block(u64 low, u64 high, Site site) {
  const bool cancelled = call(hardware_.tma, &TmaUnit::has_cancelled, high, site);
  return cancelled ? static_cast<int>(low) * hardware_.core.shape.cluster : -1;
}
void Seam::print(const char* format, std::va_list values) { std::vprintf(format, values); }
void Seam::name_role(const char* name) { call(hardware_.core, &Core::name_role, name); }
void Seam::name_barrier(u32 barrier, const isa::BarrierName& name) {
  call(hardware_.mbarriers, &MbarrierUnit::name_barrier, barrier, name);
}
void Seam::allow_unwritten_loads() { call(hardware_.core, &Core::allow_unwritten_loads); }
void Seam::assume_loads_over() { call(hardware_.accesses, &AccessChecks::assume_loads_over); }
void Seam::defer_update(u64 address, u32 bytes, Site site) {
  call(hardware_.accesses, &AccessChecks::defer_update, address, bytes, site);
}
u32 Seam::open_lease(Site site) {
  return call(hardware_.accesses, &AccessChecks::open_lease, site);
}
void Seam::close_lease(u32 lease, Site site) {
  call(hardware_.accesses, &AccessChecks::close_lease, lease, site);
}
void Seam::owe_arrival(u32 lease, u32 barrier, Site site) {
  call(hardware_.barrier_checks, &BarrierChecks::owe_arrival, lease, barrier, site);
}
void Seam::out_of_bounds(const char* sentence, Site site) {
  call(hardware_.core, &Core::out_of_bounds, sentence, site);
}
void Seam::misuse(const char* sentence, Site site) {
  call(hardware_.core, &Core::misuse, sentence, site);
}

Thread& Seam::thread() { return hardware_.core.current(); }
bool Seam::counts_instructions() const { return hardware_.core.profile != nullptr; }
u32 Seam::active_lanes(Site site) {
  return call(hardware_.collectives, &CollectiveUnit::active_lanes, site);
}
void Seam::yield(Site site) { hardware_.core.scheduler.poll(site); }
u64 Seam::global_timer() const { return hardware_.core.nanoseconds; }
void Seam::fail(ReportKind kind, const char* headline, const char* did, Site site) {
  hardware_.core.note(kind, headline, thread().at(site), did);
  hardware_.core.scheduler.halt();
  hardware_.core.stop();
}

}  // namespace tilepipe::sim
