// Blackwell's cluster launch control: a running cluster cancels one of its launch that has not
// started, and does that one's work. pipeline/schedule/work_stealing.h is the typed form.
#pragma once

#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe::isa {

// One thread asks. In every block of the cluster, 16 opaque bytes arrive at `answer` as TMA's
// would, and are credited to `barrier`. Once a cluster has seen a try fail, it may not try again.
TILEPIPE_DEVICE void try_cancel(SharedPtr<u32> answer, u32 barrier, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile(
      "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
      ".multicast::cluster::all.b128 [%0], [%1];" ::"r"(answer.address),
      "r"(barrier)
      : "memory");
#else
  detail::simulator().try_cancel(answer.address, barrier, true, site);
#endif
}

// The index of the first block of the cluster that an answer has cancelled, or -1 if none was left.
TILEPIPE_DEVICE int cancelled_block(Vector<u32, 4> answer, Site site = Site::here()) {
  const auto halves = bit_cast<Vector<u64, 2>>(answer);
#if TILEPIPE_GPU
  int block = -1;
  asm volatile(
      "{.reg .b128 answer; .reg .pred cancelled; mov.b128 answer, {%1, %2};\n"
      "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 cancelled, answer;\n"
      "@cancelled clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, answer;}"
      : "+r"(block)
      : "l"(halves[0]), "l"(halves[1]));
  return block;
#else
  return detail::simulator().cancelled_block(halves[0], halves[1], site);
#endif
}

}  // namespace tilepipe::isa
