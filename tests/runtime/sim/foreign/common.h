// What the CUDA kernels of this folder share. Each takes zeroed words, and a mode that may plant a
// fault. A line that a report should name ends in a comment with a word for it.
#pragma once

#define KERNEL(name) extern "C" __global__ void name(unsigned* out, int mode)

__device__ inline unsigned address_of(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

__device__ inline void init_barrier(unsigned long* barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(barrier)), "r"(count)
               : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
__device__ inline void expect_bytes(unsigned long* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address_of(barrier)),
               "r"(bytes)
               : "memory");
}
__device__ inline void wait_for(unsigned long* barrier, int parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @done bra "
      "over; bra again; over:}" ::"r"(address_of(barrier)),
      "r"(parity)
      : "memory");
}
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
__device__ inline void fence_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }
