// cp.async: one thread's small copy from global to shared memory, which passes through no register
// and does not hold the thread up. It suits what TMA cannot address.
//
//   isa::cp_async<4>(scales + lane, source + row, row < rows);
//   isa::cp_async_arrive(full);
//   isa::sync_warp();
//   if (lane == 0) isa::mbarrier_arrive(full);
//
// It writes through the generic proxy, so ordinary loads need no fence, before or after. If TMA or
// an MMA is to touch the bytes, the copying thread waits, and then calls `fence_proxy_async`.
#pragma once

#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe::isa {

// Both addresses must be aligned to `Bytes`. Unless `inside`, it writes zeros and ignores `from`.
template <int Bytes, class T>
TILEPIPE_DEVICE void cp_async(SharedPtr<T> to, GlobalPtr<const T> from, bool inside,
                              Site site = Site::here()) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16, "cp_async moves 4, 8 or 16 bytes.");
  static_assert(!tilepipe::detail::kConst<T>, "cp_async needs memory that this role produces.");
#if TILEPIPE_GPU
  // Only the widest copy can go around L1.
  if constexpr (Bytes == 16) {
    asm volatile(
        "{.reg .pred outside; setp.eq.u32 outside, %2, 0;\n"
        "cp.async.cg.shared.global [%0], [%1], 16, outside;}" ::"r"(to.address),
        "l"(from.address), "r"(static_cast<u32>(inside))
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred outside; setp.eq.u32 outside, %2, 0;\n"
        "cp.async.ca.shared.global [%0], [%1], %3, outside;}" ::"r"(to.address),
        "l"(from.address), "r"(static_cast<u32>(inside)), "n"(Bytes)
        : "memory");
  }
#else
  detail::simulator().cp_async(detail::memory_operand<detail::Reach::kBlock>(to, Bytes),
                               from.address, inside, site);
#endif
}

// Closes a group of this thread's copies.
TILEPIPE_DEVICE void cp_async_commit() {
#if TILEPIPE_GPU
  asm volatile("cp.async.commit_group;" ::: "memory");
#else
  detail::simulator().cp_async_commit();
#endif
}

// Waits until all but the last `Pending` of this thread's groups have landed. Other threads may
// read them after a barrier.
template <int Pending> TILEPIPE_DEVICE void cp_async_wait(Site site = Site::here()) {
  static_assert(Pending >= 0, "cp_async_wait counts the groups that may still be under way.");
#if TILEPIPE_GPU
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#else
  detail::simulator().cp_async_wait(Pending, site);
#endif
}

// Keeps the current phase of a barrier of this block open until all of this thread's earlier copies
// have landed, committed or not. It is none of the barrier's counted arrivals, and one of those
// must be ordered after it, or the phase may have ended already.
TILEPIPE_DEVICE void cp_async_arrive(u32 barrier, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
#else
  detail::simulator().cp_async_arrive(barrier, site);
#endif
}

}  // namespace tilepipe::isa
