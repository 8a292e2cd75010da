#include <tilepipe/runtime/sim/machine.h>
#include <tilepipe/runtime/sim/seam.h>

namespace tilepipe::sim {

template <class Method, class... Args>
decltype(auto) Seam::call(Method method, const Args&... args) {
  try {
    return (machine_.*method)(args...);
  } catch (const Machine::Fault&) {
    // A fiber must not be left from inside a handler.
    machine_.scheduler_.halt();
  }
  machine_.stop();
}

const isa::detail::ThreadPlace& Seam::place() { return call(&Machine::place); }
u32 Seam::shared_address(const void* member_of_smem, Site site) {
  return call(&Machine::shared_address, member_of_smem, site);
}
void* Seam::shared_object(u32 address) { return call(&Machine::shared_object, address); }
u32 Seam::map_to_block(u32 address, int rank, Site site) {
  return call(&Machine::map_to_block, address, rank, site);
}
void Seam::load(const isa::detail::MemoryOperand& from, void* value, Site site) {
  call(&Machine::load, from, value, site);
}
void Seam::store(const isa::detail::MemoryOperand& to, const void* value, Site site) {
  call(&Machine::store, to, value, site);
}
u32 Seam::atomic(isa::detail::AtomicOp op, u64 address, u32 value, Site site) {
  return call(&Machine::atomic, op, address, value, site);
}
u64 Seam::atomic_update(u64 address, u32 bytes, isa::detail::AtomicUpdate update, u64 operand,
                        Site site) {
  return call(&Machine::atomic_update, address, bytes, update, operand, site);
}
void Seam::move_matrices(const isa::detail::MatrixMove& move, Site site) {
  call(&Machine::move_matrices, move, site);
}
void Seam::sync_warp(Site site) { call(&Machine::sync_warp, site); }
bool Seam::elect(Site site) { return call(&Machine::elect, site); }
u32 Seam::shuffle(u32 value, int source_lane, Site site) {
  return call(&Machine::shuffle, value, source_lane, site);
}
void Seam::named_barrier(int id, int threads, bool wait, Site site) {
  call(&Machine::named_barrier, id, threads, wait, site);
}
void Seam::cluster_arrive(bool relaxed, Site site) {
  call(&Machine::cluster_arrive, relaxed, site);
}
void Seam::cluster_wait(Site site) { call(&Machine::cluster_wait, site); }
void Seam::set_max_registers(int count, bool grow, Site site) {
  call(&Machine::set_max_registers, count, grow, site);
}
void Seam::launch_dependents() { call(&Machine::launch_dependents); }
void Seam::wait_for_previous_kernels() { call(&Machine::wait_for_previous_kernels); }
void Seam::mbarrier_init(u32 barrier, u32 count, Site site) {
  call(&Machine::mbarrier_init, barrier, count, site);
}
void Seam::mbarrier_update(u32 barrier, const isa::detail::BarrierUpdate& update, Site site) {
  call(&Machine::mbarrier_update, barrier, update, site);
}
bool Seam::mbarrier_wait(u32 barrier, u32 parity, bool block, Site site) {
  return call(&Machine::mbarrier_wait, barrier, parity, block, site);
}
void Seam::fence_mbarrier_init() { call(&Machine::fence_mbarrier_init); }
void Seam::fence_proxy_async() { call(&Machine::fence_proxy_async); }
void Seam::tma_load(const isa::detail::TensorCopy& copy, Site site) {
  call(&Machine::tma_load, copy, site);
}
void Seam::tma_store(const isa::detail::TensorCopy& copy, Site site) {
  call(&Machine::tma_store, copy, site);
}
void Seam::tma_store_commit() { call(&Machine::tma_store_commit); }
void Seam::tma_store_wait(int pending, bool source_only, Site site) {
  call(&Machine::tma_store_wait, pending, source_only, site);
}
void Seam::wgmma_fence(Site site) { call(&Machine::wgmma_fence, site); }
void Seam::wgmma(const isa::detail::MmaOperands& operands, Site site) {
  call(&Machine::wgmma, operands, site);
}
void Seam::wgmma_commit(Site site) { call(&Machine::wgmma_commit, site); }
void Seam::wgmma_wait(int pending, Site site) { call(&Machine::wgmma_wait, pending, site); }
void Seam::mma(const isa::detail::MmaOperands& operands, Site site) {
  call(&Machine::mma, operands, site);
}
void Seam::touched_in_flight(const isa::detail::RegisterState& state, bool dying, Site site) {
  call(&Machine::touched_in_flight, state, dying, site);
}
void Seam::tcgen05_alloc(u32 result, int columns, Site site) {
  call(&Machine::tcgen05_alloc, result, columns, site);
}
void Seam::tcgen05_relinquish(Site site) { call(&Machine::tcgen05_relinquish, site); }
void Seam::tcgen05_dealloc(u32 address, int columns, Site site) {
  call(&Machine::tcgen05_dealloc, address, columns, site);
}
void Seam::tcgen05_move(const isa::detail::TmemMove& move, Site site) {
  call(&Machine::tcgen05_move, move, site);
}
void Seam::tcgen05_wait(bool stores, Site site) { call(&Machine::tcgen05_wait, stores, site); }
void Seam::tcgen05_fence_before(Site site) { call(&Machine::tcgen05_fence_before, site); }
void Seam::tcgen05_fence_after(Site site) { call(&Machine::tcgen05_fence_after, site); }
void Seam::tcgen05_cp(u32 to, u64 from, u32 lease, Site site) {
  call(&Machine::tcgen05_cp, to, from, lease, site);
}
void Seam::tcgen05_mma(const isa::detail::Tcgen05Mma& mma, Site site) {
  call(&Machine::tcgen05_mma, mma, site);
}
void Seam::tcgen05_commit(u32 barrier, Site site) { call(&Machine::tcgen05_commit, barrier, site); }
void Seam::name_role(const char* name) { call(&Machine::name_role, name); }
void Seam::name_barrier(u32 barrier, const isa::BarrierName& name) {
  call(&Machine::name_barrier, barrier, name);
}
void Seam::allow_unwritten_loads() { call(&Machine::allow_unwritten_loads); }
void Seam::assume_loads_over() { call(&Machine::assume_loads_over); }
u32 Seam::open_lease(Site site) { return call(&Machine::open_lease, site); }
void Seam::close_lease(u32 lease, Site site) { call(&Machine::close_lease, lease, site); }
void Seam::out_of_bounds(const char* sentence, Site site) {
  call(&Machine::out_of_bounds, sentence, site);
}
void Seam::misuse(const char* sentence, Site site) { call(&Machine::misuse, sentence, site); }

Thread& Seam::thread() { return machine_.current(); }
bool Seam::counts_instructions() const { return machine_.profile_ != nullptr; }
u32 Seam::active_lanes(Site site) { return call(&Machine::active_lanes, site); }
void Seam::yield(Site site) { machine_.scheduler_.poll(site); }
u64 Seam::global_timer() const { return machine_.nanoseconds_; }
void Seam::fail(ReportKind kind, const char* headline, const char* did, Site site) {
  machine_.note(kind, headline, thread().at(site), did);
  machine_.scheduler_.halt();
  machine_.stop();
}

}  // namespace tilepipe::sim
