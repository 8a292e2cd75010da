// st.async: a store into another block's shared memory that credits its bytes to a barrier there.
// Whoever waits for that barrier with `mbarrier_wait_cluster` sees the data, with no fence.
#pragma once

#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe::isa {

// `barrier` is an address from `mapa`, in the same block as `to`.
template <class T>
TILEPIPE_DEVICE void st_async(ClusterPtr<T> to, const Vector<T, 4>& values, u32 barrier,
                              Site site = Site::here()) {
  static_assert(sizeof(T) == 4, "st_async moves four words.");
#if TILEPIPE_GPU
  const auto v = bit_cast<Vector<u32, 4>>(values);
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to.address),
      "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(barrier)
      : "memory");
#else
  to.store(values, site);
  detail::simulator().mbarrier_update(barrier, {.complete_bytes = sizeof values}, site);
#endif
}

}  // namespace tilepipe::isa
