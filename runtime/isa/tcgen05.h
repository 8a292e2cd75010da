// SM100's tensor memory and the asynchronous MMA that sums into it.
//
//   tcgen05_mma<MmaKind::kPlain>(sums, a, b, kInstruction, false);  tcgen05_commit(done);
//   mbarrier_wait(done, 0);  tcgen05_fence_after_thread_sync();
//   auto row = tcgen05_ld<TmemShape::k32x32b, 32>(sums + 32 * warp * kTmemLaneStride);
//
// One thread issues an MMA, a copy or a commit. A whole warp makes each other call, bar the fences,
// with the same operands. pipeline/sm100/ derives all of this from tile types.
//
// `Blocks` is PTX's `cta_group`, and is the same in a whole kernel. With 2, the blocks whose ranks
// differ in bit 0 are a pair. A warp of each allocates and frees. A thread of the even one issues
// for both: each block gives its own rows of A and half of B's, and gets the sums of those rows.
#pragma once

#include <tilepipe/runtime/isa/memory.h>
#include <tilepipe/runtime/isa/mma.h>
#include <tilepipe/runtime/isa/tcgen05_descriptors.h>

namespace tilepipe::isa {

// Waits until `columns` (a power of two from 32 to 512) are free, and stores their address.
template <int Blocks = 1>
TILEPIPE_DEVICE void tcgen05_alloc(SharedPtr<u32> result, int columns, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile(
      "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(result.address),
      "r"(columns), "n"(Blocks)
      : "memory");
#else
  detail::simulator().tcgen05_alloc(result.address, columns, Blocks, site);
#endif
}

// Promises that this block allocates no more, which lets another block start on its SM.
template <int Blocks = 1>
TILEPIPE_DEVICE void tcgen05_relinquish_alloc_permit(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(Blocks)
               : "memory");
#else
  detail::simulator().tcgen05_relinquish(site);
#endif
}

// A block must free all that it has allocated before it ends.
template <int Blocks = 1>
TILEPIPE_DEVICE void tcgen05_dealloc(TmemAddress address, int columns, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address.bits),
               "r"(columns), "n"(Blocks)
               : "memory");
#else
  detail::simulator().tcgen05_dealloc(address.bits, columns, site);
#endif
}

// The form 32x128b.warpx4: 32 rows of 16 bytes go to 4 columns of each quarter of the lanes. The
// thread's later MMAs follow it with no wait.
template <int Blocks = 1>
TILEPIPE_DEVICE void tcgen05_cp_scales(TmemAddress to, Tcgen05Descriptor from,
                                       Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(to.bits), "l"(from.bits),
               "n"(Blocks)
               : "memory");
#else
  detail::simulator().tcgen05_cp(to.bits, from.bits, from.lease.id, Blocks, site);
#endif
}

// d = a * b, plus d if `accumulate`. kPlain is the kind for f16 and bf16. MMAs of one shape into
// one accumulator run in order.
template <MmaKind Kind, int Blocks = 1>
TILEPIPE_DEVICE void tcgen05_mma(TmemAddress d, Tcgen05Descriptor a, Tcgen05Descriptor b,
                                 u32 instruction, bool accumulate, Site site = Site::here()) {
  static_assert(Kind < MmaKind::kMxf8f6f4,
                "This kind has block scales: call tcgen05_mma_block_scaled.");
#if TILEPIPE_GPU
  asm volatile(
      "{.reg .pred add; setp.ne.u32 add, %4, 0;\n"
      "tcgen05.mma.cta_group::%6.kind::%5 [%0], %1, %2, %3, add;}" ::"r"(d.bits),
      "l"(a.bits), "l"(b.bits), "r"(instruction), "r"(static_cast<u32>(accumulate)),
      "C"(detail::Spelled<detail::Text{} + detail::ptx_name(Kind)>::kChars), "n"(Blocks)
      : "memory");
#else
  detail::simulator().tcgen05_mma({.kind = Kind,
                                   .instruction = instruction,
                                   .d = d.bits,
                                   .a = a.bits,
                                   .b = b.bits,
                                   .accumulate = accumulate,
                                   .leases = {d.lease.id, a.lease.id, b.lease.id},
                                   .blocks = Blocks},
                                  site);
#endif
}

// The same for one block's f16 and bf16 with A in tensor memory: a lane for each row, and 8 columns
// for its 16 elements.
TILEPIPE_DEVICE void tcgen05_mma(TmemAddress d, TmemAddress a, Tcgen05Descriptor b, u32 instruction,
                                 bool accumulate, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile(
      "{.reg .pred add; setp.ne.u32 add, %4, 0;\n"
      "tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, add;}" ::"r"(d.bits),
      "r"(a.bits), "l"(b.bits), "r"(instruction), "r"(static_cast<u32>(accumulate))
      : "memory");
#else
  detail::simulator().tcgen05_mma({.instruction = instruction,
                                   .d = d.bits,
                                   .a = a.bits,
                                   .b = b.bits,
                                   .accumulate = accumulate,
                                   .leases = {d.lease.id, a.lease.id, b.lease.id},
                                   .a_in_tensor_memory = true},
                                  site);
#endif
}

// The same with a scale for each `Block` elements along K. Row r's are in lane r % 32 of column
// r / 32 from `a_scales` or `b_scales`, in every quarter of the lanes.
template <MmaKind Kind, int Block, int Blocks = 1>
TILEPIPE_DEVICE void tcgen05_mma_block_scaled(TmemAddress d, Tcgen05Descriptor a,
                                              Tcgen05Descriptor b, u32 instruction,
                                              TmemAddress a_scales, TmemAddress b_scales,
                                              bool accumulate, Site site = Site::here()) {
  static_assert(
      Kind >= MmaKind::kMxf8f6f4 && (Block == 32 || (Block == 16 && Kind == MmaKind::kMxf4nvf4)),
      "The kinds with scales take blocks of 32, and kMxf4nvf4 blocks of 16 as well.");
#if TILEPIPE_GPU
  // The spellings .block16 and .block32 came only with CUDA 12.9.
  constexpr int kScales = (Kind == MmaKind::kMxf8f6f4 ? 32 : 64) / Block;
  asm volatile(
      "{.reg .pred add; setp.ne.u32 add, %6, 0;\n"
      "tcgen05.mma.cta_group::%9.kind::%7.block_scale.scale_vec::%8X "
      "[%0], %1, %2, %3, [%4], [%5], add;}" ::"r"(d.bits),
      "l"(a.bits), "l"(b.bits), "r"(instruction), "r"(a_scales.bits), "r"(b_scales.bits),
      "r"(static_cast<u32>(accumulate)),
      "C"(detail::Spelled<detail::Text{} + detail::ptx_name(Kind)>::kChars), "n"(kScales),
      "n"(Blocks)
      : "memory");
#else
  detail::simulator().tcgen05_mma({Kind,
                                   instruction,
                                   d.bits,
                                   a.bits,
                                   b.bits,
                                   accumulate,
                                   {d.lease.id, a.lease.id, b.lease.id},
                                   Block,
                                   a_scales.bits,
                                   b_scales.bits,
                                   Blocks},
                                  site);
#endif
}

// Arrives once on `barrier` when all this thread's MMAs and copies so far are over.
TILEPIPE_DEVICE void tcgen05_commit(u32 barrier, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
      : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kMma, detail::probe_clock());
#else
  detail::simulator().tcgen05_commit(barrier, site);
#endif
}

// The same at that place in each block of the cluster whose bit is in `block_mask`.
template <int Blocks = 1>
TILEPIPE_DEVICE void tcgen05_commit_multicast(u32 barrier, u16 block_mask,
                                              Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile(
      "tcgen05.commit.cta_group::%2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 "
      "[%0], %1;" ::"r"(barrier),
      "h"(block_mask), "n"(Blocks)
      : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kMma, detail::probe_clock());
#else
  detail::simulator().tcgen05_commit_to_each(barrier, block_mask, site);
#endif
}

namespace detail {

template <TmemShape Shape, int Count> constexpr Text tmem_move_suffix() {
  constexpr int kEach = registers_per_repeat(Shape);
  static_assert(Count >= kEach && Count <= 32 && (Count & (Count - 1)) == 0,
                "A move has a power of two of registers up to 32, and no fewer than its shape's.");
  const char* const names[] = {"32x32b", "16x64b", "16x128b", "16x256b"};
  return Text{} + ".sync.aligned." + names[static_cast<int>(Shape)] + ".x" + Count / kEach + ".b32";
}

}  // namespace detail

// Every move names 32 registers, of which ptxas keeps those that the instruction has.
// clang-format off
#define TILEPIPE_EACH_OF_32(F) \
  F(0) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15) \
  F(16) F(17) F(18) F(19) F(20) F(21) F(22) F(23) F(24) F(25) F(26) F(27) F(28) F(29) F(30) F(31)
// clang-format on
#define TILEPIPE_MOVE_OUT(I) "mov.b32 %" #I ", r" #I ";"
#define TILEPIPE_MOVE_IN(I) "mov.b32 r" #I ", %" #I ";"
#define TILEPIPE_OUTPUT(I) "=r"(all[I]),
#define TILEPIPE_INPUT(I) "r"(all[I]),

// Warp w reaches only lanes 32 * (w % 4) onwards. With k32x32b, thread t has a row of lane t; with
// k16x256b, the warp has 16 lanes laid out as an MMA's result. The values can be used at once, but
// the columns are in use until `tcgen05_wait_ld`.
template <TmemShape Shape, int Count>
TILEPIPE_DEVICE Vector<u32, Count> tcgen05_ld(TmemAddress from, Site site = Site::here()) {
  [[maybe_unused]] constexpr detail::Text kSuffix = detail::tmem_move_suffix<Shape, Count>();
  Vector<u32, Count> values{};
#if TILEPIPE_GPU
  u32 all[32];
  asm volatile(
      "{.reg .b32 r<32>; tcgen05.ld%33 %34, [%32];\n" TILEPIPE_EACH_OF_32(TILEPIPE_MOVE_OUT) "}"
      : TILEPIPE_EACH_OF_32(TILEPIPE_OUTPUT) "+r"(from.bits)
      : "C"(detail::Spelled<kSuffix>::kChars),
        "C"(detail::Spelled<detail::with_registers({}, "r", Count)>::kChars)
      : "memory");
  TILEPIPE_UNROLL
  for (int i = 0; i < Count; ++i) values[i] = all[i];
#else
  detail::simulator().tcgen05_move({false, Shape, Count, from.bits, from.lease.id, values.values},
                                   site);
#endif
  return values;
}

// The same the other way. It is over after `tcgen05_wait_st`.
template <TmemShape Shape, int Count>
TILEPIPE_DEVICE void tcgen05_st(TmemAddress to, Vector<u32, Count> values,
                                Site site = Site::here()) {
  [[maybe_unused]] constexpr detail::Text kSuffix = detail::tmem_move_suffix<Shape, Count>();
#if TILEPIPE_GPU
  u32 all[32] = {};
  TILEPIPE_UNROLL
  for (int i = 0; i < Count; ++i) all[i] = values[i];
  asm volatile(
      "{.reg .b32 r<32>;" TILEPIPE_EACH_OF_32(TILEPIPE_MOVE_IN) "tcgen05.st%33 [%32], %34;}"
      :
      : TILEPIPE_EACH_OF_32(TILEPIPE_INPUT) "r"(to.bits), "C"(detail::Spelled<kSuffix>::kChars),
        "C"(detail::Spelled<detail::with_registers({}, "r", Count)>::kChars)
      : "memory");
#else
  detail::simulator().tcgen05_move({true, Shape, Count, to.bits, to.lease.id, values.values}, site);
#endif
}

#undef TILEPIPE_EACH_OF_32
#undef TILEPIPE_MOVE_OUT
#undef TILEPIPE_MOVE_IN
#undef TILEPIPE_OUTPUT
#undef TILEPIPE_INPUT

// Waits for this warp's loads from tensor memory. Their registers may be used only after it.
TILEPIPE_DEVICE void tcgen05_wait_ld(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
#else
  detail::simulator().tcgen05_wait(false, site);
#endif
}

// Waits for this warp's stores to tensor memory.
TILEPIPE_DEVICE void tcgen05_wait_st(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
#else
  detail::simulator().tcgen05_wait(true, site);
#endif
}

// A barrier orders the instructions above only between these two: the first comes before the
// arrival, and the second after the wait. A commit includes the first.
TILEPIPE_DEVICE void tcgen05_fence_before_thread_sync(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
#else
  detail::simulator().tcgen05_fence_before(site);
#endif
}

TILEPIPE_DEVICE void tcgen05_fence_after_thread_sync(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
#else
  detail::simulator().tcgen05_fence_after(site);
#endif
}

}  // namespace tilepipe::isa
