// Flags and counters in global memory, by which blocks order their work. All have GPU scope.
#pragma once

#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe::isa {

TILEPIPE_DEVICE u32 ld_acquire(GlobalPtr<const u32> flag, Site site = Site::here()) {
#if TILEPIPE_GPU
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag.address) : "memory");
  return value;
#else
  return detail::simulator().atomic(detail::AtomicOp::kLoadAcquire, flag.address, 0, site);
#endif
}

TILEPIPE_DEVICE void st_release(GlobalPtr<u32> flag, u32 value, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag.address), "r"(value) : "memory");
#else
  detail::simulator().atomic(detail::AtomicOp::kStoreRelease, flag.address, value, site);
#endif
}

// Returns the value before. It orders no other access.
TILEPIPE_DEVICE u32 atom_add_relaxed(GlobalPtr<u32> counter, u32 value, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %0;"
               : "+r"(value)
               : "l"(counter.address)
               : "memory");
  return value;
#else
  return detail::simulator().atomic(detail::AtomicOp::kAddRelaxed, counter.address, value, site);
#endif
}

TILEPIPE_DEVICE u32 atom_add_acq_rel(GlobalPtr<u32> counter, u32 value, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;"
               : "+r"(value)
               : "l"(counter.address)
               : "memory");
  return value;
#else
  return detail::simulator().atomic(detail::AtomicOp::kAddAcquireRelease, counter.address, value,
                                    site);
#endif
}

}  // namespace tilepipe::isa
