// The GPU's side of debug mode and tracing. A kernel has it only when it is compiled with
// TILEPIPE_PROBE defined; otherwise every function here is empty.
#pragma once

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/operands.h>
#include <tilepipe/runtime/isa/probe_data.h>

#if TILEPIPE_GPU
#ifdef TILEPIPE_PROBE
extern "C" {
__constant__ tilepipe::isa::detail::Probe tilepipe_probe;
}
#endif

namespace tilepipe::isa::detail {

#ifdef TILEPIPE_PROBE
// A shared address also holds its block's rank in the cluster, above these bits.
inline constexpr u32 kSharedOffsetMask = 0xffffff;

TILEPIPE_DEVICE bool first_active_lane() { return threadIdx.x % 32 == __ffs(__activemask()) - 1; }

TILEPIPE_DEVICE void probe_role(const char* name) {
  if (blockIdx.x == 0 && first_active_lane()) {
    tilepipe_probe.board->roles[threadIdx.x / 32].assign(name);
  }
}

// Barriers are 8 bytes apart, so neighbours get their own slots.
TILEPIPE_DEVICE void probe_barrier(u32 barrier, const BarrierName& name) {
  if (blockIdx.x != 0) return;
  const u32 address = barrier & kSharedOffsetMask;
  for (u32 i = 0; i < ProbeBoard::kBarriers; ++i) {
    auto& slot = tilepipe_probe.board->barriers[(address / 8 + i) % ProbeBoard::kBarriers];
    if (slot.address != 0 && slot.address != address) continue;
    slot.address = address;
    slot.stage = name.stage;
    slot.owner.assign(name.owner);
    slot.purpose.assign(name.purpose);
    slot.supplier.assign(name.supplier);
    return;
  }
}

TILEPIPE_DEVICE u64 probe_clock() { return static_cast<u64>(clock64()); }

TILEPIPE_DEVICE void probe_event(ProbeTrace::Kind kind, u64 begin, u32 barrier = 0) {
  const u64 end = probe_clock();
  if (tilepipe_probe.trace == nullptr || blockIdx.x >= ProbeTrace::kBlocks) return;
  if (!first_active_lane()) return;
  auto& warp = tilepipe_probe.trace->warps[blockIdx.x][threadIdx.x / 32];
  const u32 index = atomicAdd(&warp.count, 1U);
  if (index < ProbeTrace::kEvents)
    warp.events[index] = {begin, end, kind, barrier & kSharedOffsetMask};
}

// Whether the phase completed within the limit. The loop stays inside one asm block: ptxas
// serializes wgmma, or spills, around a trap or a call in a C++ wait loop.
TILEPIPE_DEVICE bool bounded_wait(u32 barrier, u32 parity) {
  u32 done;
  asm volatile(
      "{.reg .pred ready, waiting; .reg .u64 deadline, now;\n"
      "mov.u64 deadline, %%globaltimer; add.u64 deadline, deadline, %3;\n"
      "AGAIN: mbarrier.try_wait.parity.shared.b64 ready, [%1], %2;\n"
      "mov.u64 now, %%globaltimer; setp.lt.and.u64 waiting, now, deadline, !ready;\n"
      "@waiting bra AGAIN; selp.u32 %0, 1, 0, ready;}"
      : "=r"(done)
      : "r"(barrier), "r"(parity), "l"(tilepipe_probe.wait_limit_ns)
      : "memory");
  return done != 0;
}

// Past the limit the warp signs the board, gives the other stuck warps as long again to do so, and
// only then ends the launch.
TILEPIPE_DEVICE void probed_wait(u32 barrier, u32 parity, Site site) {
  const u64 begin = probe_clock();
  bool done = bounded_wait(barrier, parity);
  if (!done) {
    auto& stuck = tilepipe_probe.board->stuck[blockIdx.x % ProbeBoard::kBlocks][threadIdx.x / 32];
    stuck.block = static_cast<int>(blockIdx.x);
    stuck.barrier = barrier & kSharedOffsetMask;
    stuck.parity = parity;
    stuck.file.assign(site.file);
    stuck.line = site.line;
    __threadfence_system();
    done = bounded_wait(barrier, parity);
    if (done) stuck.line = 0;
  }
  asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 0; @p trap;}" ::"r"(static_cast<u32>(done)));
  probe_event(ProbeTrace::Kind::kBarrierWait, begin, barrier);
}
#else
TILEPIPE_DEVICE void probe_role(const char*) {}
TILEPIPE_DEVICE void probe_barrier(u32, const BarrierName&) {}
TILEPIPE_DEVICE u64 probe_clock() { return 0; }
TILEPIPE_DEVICE void probe_event(ProbeTrace::Kind, u64, u32 = 0) {}
#endif

}  // namespace tilepipe::isa::detail
#endif
