// Where a thread is, and how threads meet: shuffles, named and cluster barriers, register budgets.
// Every collective here takes the whole warp, and orders the memory accesses of its lanes.
#pragma once

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::isa {

#if TILEPIPE_GPU
TILEPIPE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TILEPIPE_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TILEPIPE_DEVICE int block_count() { return static_cast<int>(gridDim.x); }
TILEPIPE_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
#else
// This thread's index in its block, the block's in the grid, and the two counts.
inline int thread_index() { return detail::simulator().place().thread; }
inline int block_index() { return detail::simulator().place().block; }
inline int block_count() { return detail::simulator().place().blocks; }
inline int block_threads() { return detail::simulator().place().threads; }
#endif

// This block's index in its cluster.
TILEPIPE_DEVICE int cluster_rank() {
#if TILEPIPE_GPU
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
#else
  return detail::simulator().place().cluster_rank;
#endif
}

// 0 to 31, within the warp.
TILEPIPE_DEVICE int lane_index() { return thread_index() & (kWarpThreads - 1); }

// shfl.sync.idx: `value` as lane `source_lane` holds it.
template <class T> TILEPIPE_DEVICE T shfl(T value, int source_lane, Site site = Site::here()) {
  static_assert(sizeof(T) == 4, "A shuffle moves 32 bits.");
#if TILEPIPE_GPU
  return bit_cast<T>(__shfl_sync(~0U, bit_cast<u32>(value), source_lane));
#else
  return bit_cast<T>(detail::simulator().shuffle(bit_cast<u32>(value), source_lane, site));
#endif
}

// shfl.sync.bfly: `value` as lane `lane ^ mask` holds it.
template <class T> TILEPIPE_DEVICE T shfl_xor(T value, int mask, Site site = Site::here()) {
#if TILEPIPE_GPU
  return bit_cast<T>(__shfl_xor_sync(~0U, bit_cast<u32>(value), mask));
#else
  return shfl(value, lane_index() ^ mask, site);
#endif
}

// The shuffle tells ptxas that the value is uniform, so that descriptors and addresses made from it
// stay in uniform registers.
TILEPIPE_DEVICE int warp_index(Site site = Site::here()) {
  return shfl(thread_index() >> 5, 0, site);
}

// True in one lane, the same one each time. With `lane_index() == 0` instead, ptxas wraps TMA
// instructions in loops.
TILEPIPE_DEVICE bool elect_one(Site site = Site::here()) {
#if TILEPIPE_GPU
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
               : "=r"(elected)::"memory");
  return elected != 0;
#else
  return detail::simulator().elect(site);
#endif
}

// All 32 lanes meet, and then see each other's stores.
TILEPIPE_DEVICE void sync_warp(Site site = Site::here()) {
#if TILEPIPE_GPU
  __syncwarp();
#else
  detail::simulator().sync_warp(site);
#endif
}

// Named barrier 0, with every thread that has not returned.
TILEPIPE_DEVICE void sync_block(Site site = Site::here()) {
#if TILEPIPE_GPU
  __syncthreads();
#else
  detail::simulator().named_barrier(0, 0, true, site);
#endif
}

// Waits until `threads` (whole warps) have come to barrier `id`, which is 0 to 15.
TILEPIPE_DEVICE void bar_sync(int id, int threads, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
#else
  detail::simulator().named_barrier(id, threads, true, site);
#endif
}

// Counts at that barrier, and goes on without waiting.
TILEPIPE_DEVICE void bar_arrive(int id, int threads, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
#else
  detail::simulator().named_barrier(id, threads, false, site);
#endif
}

// Whole warps arrive at the cluster barrier, publishing their stores. A `cluster_wait` must follow.
TILEPIPE_DEVICE void cluster_arrive(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#else
  detail::simulator().cluster_arrive(false, site);
#endif
}

// Publishes nothing but the barriers that `fence_mbarrier_init` covered.
TILEPIPE_DEVICE void cluster_arrive_relaxed(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  detail::simulator().cluster_arrive(true, site);
#endif
}

// Waits until every thread of the cluster that has not returned has arrived.
TILEPIPE_DEVICE void cluster_wait(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("barrier.cluster.wait;" ::: "memory");
#else
  detail::simulator().cluster_wait(site);
#endif
}

// `cluster_arrive` and `cluster_wait` in one.
TILEPIPE_DEVICE void sync_cluster(Site site = Site::here()) {
  cluster_arrive(site);
  cluster_wait(site);
}

// The whole warpgroup calls these. Growing waits until other warpgroups have given enough up.
template <int Registers> TILEPIPE_DEVICE void setmaxnreg_inc(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
#else
  detail::simulator().set_max_registers(Registers, true, site);
#endif
}

// Gives registers up, down to a multiple of 8 from 24.
template <int Registers> TILEPIPE_DEVICE void setmaxnreg_dec(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
#else
  detail::simulator().set_max_registers(Registers, false, site);
#endif
}

// Programmatic dependent launch: once a thread of every block has called this, the next kernel of
// the stream may start, if it is one that `overlaps_previous`. Call it after the wait below, or
// that kernel may overlap the kernels before this one as well.
TILEPIPE_DEVICE void griddepcontrol_launch_dependents() {
#if TILEPIPE_GPU
  asm volatile("griddepcontrol.launch_dependents;");
#else
  detail::simulator().launch_dependents();
#endif
}

// Waits until the kernels before this one in the stream have ended.
TILEPIPE_DEVICE void griddepcontrol_wait() {
#if TILEPIPE_GPU
  asm volatile("griddepcontrol.wait;" ::: "memory");
#else
  detail::simulator().wait_for_previous_kernels();
#endif
}

}  // namespace tilepipe::isa
