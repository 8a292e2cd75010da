// Hopper's asynchronous warpgroup MMA. All four warps of a warpgroup call each function:
//
//   wgmma_fence(d);  wgmma<kOp>(d, a, b, true);  wgmma_commit();  wgmma_wait<0>(d);
//
// pipeline/sm90/mma.h derives the instruction and the descriptors from tile types.
#pragma once

#include <tilepipe/runtime/isa/annotate.h>
#include <tilepipe/runtime/isa/operands.h>
#include <tilepipe/runtime/isa/ptx_text.h>
#include <tilepipe/runtime/isa/registers.h>
#include <tilepipe/runtime/isa/wgmma_asm.h>

namespace tilepipe::isa {

// Where an operand lies in shared memory, in the instruction's own 64 bits.
struct MatrixDescriptor {
  u32 low = 0;  // Start address and leading offset. Only this half changes as a kernel runs.
  u32 high = 0;
  Lease lease = {};

  // `swizzle_bytes` is 32, 64 or 128, or 16 for none.
  static constexpr MatrixDescriptor make(u32 address, u32 leading_bytes, u32 stride_bytes,
                                         int swizzle_bytes, Lease lease = {}) {
    const u32 mode =
        (8 - static_cast<u32>(tilepipe::detail::floor_log2(static_cast<u64>(swizzle_bytes)))) % 4;
    return {(address >> 4 & 0x3fff) + (leading_bytes >> 4 << 16), stride_bytes >> 4 | mode << 30,
            lease.noting_loads_in(nullptr)};
  }
  constexpr MatrixDescriptor advanced(u32 bytes) const { return {low + (bytes >> 4), high, lease}; }
  constexpr u64 bits() const { return u64{high} << 32 | low; }
};

namespace detail {

constexpr Text wgmma_head(MmaOp op) { return Text{} + (op.sparse ? "mov.b32 metadata," : "//"); }

constexpr Text wgmma_name(MmaOp op) {
  return Text{} + "wgmma.mma_async" + (op.sparse ? ".sp" : "") + ".sync.aligned.m64n" + op.n + "k" +
         op.k + (op.saturate ? ".satfinite" : "") + op.d + op.a + op.b;
}

constexpr Text wgmma_tail(MmaOp op, bool a_in_registers) {
  const Text tail = (op.sparse ? Text{} + "metadata, " + op.selector + ", " : Text{}) + "add";
  if (!is_float(op.a)) return tail;
  const Text signs = tail + (op.negate_a ? ", -1" : ", 1") + (op.negate_b ? ", -1" : ", 1");
  if (size_of(op.a) != 2) return signs;
  return (a_in_registers ? signs : signs + (op.transpose_a ? ", 1" : ", 0")) +
         (op.transpose_b ? ", 1" : ", 0");
}

template <MmaOp Op, class T, int N> constexpr void check_accumulator() {
  using Register = tilepipe::detail::Select<Op.d == DType::kF32, float, u32>;
  static_assert(
      N == Op.d_registers() && tilepipe::detail::kSame<T, Register>,
      "The accumulator does not fit the MMA: it is N / 2 floats, or u32 for other types.");
}

#if !TILEPIPE_GPU
template <class D>
MmaOperands describe_wgmma(MmaOp op, D& d, MatrixDescriptor b, bool accumulate, u32 metadata) {
  return {.op = op,
          .d = RegisterAccess::values(d),
          .b_descriptor = b.bits(),
          .b_lease = b.lease.id,
          .metadata = metadata,
          .accumulate = accumulate,
          .d_state = RegisterAccess::state(d)};
}
#endif

}  // namespace detail

// Puts registers under the `wgmma_fence` that follows at once.
template <class T, int N> TILEPIPE_DEVICE void wgmma_fence_also(Registers<T, N>& registers) {
#if TILEPIPE_GPU
  pin(registers);
#else
  detail::RegisterAccess::state(registers)->fenced = true;
#endif
}

TILEPIPE_DEVICE void wgmma_fence(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#else
  detail::simulator().wgmma_fence(site);
#endif
}

// Comes before the first MMA on `registers`, and again after any other use of them.
template <class T, int N>
TILEPIPE_DEVICE void wgmma_fence(Registers<T, N>& registers, Site site = Site::here()) {
  wgmma_fence_also(registers);
  wgmma_fence(site);
}

// d = a * b, plus d if `accumulate`.
template <MmaOp Op, class T, int N>
TILEPIPE_DEVICE void wgmma(Registers<T, N>& d, MatrixDescriptor a, MatrixDescriptor b,
                           bool accumulate, u32 metadata = 0, Site site = Site::here()) {
  detail::check_accumulator<Op, T, N>();
#if TILEPIPE_GPU
  detail::WgmmaAsm<N>::template issue<detail::Spelled<detail::wgmma_head(Op)>,
                                      detail::Spelled<detail::wgmma_name(Op)>,
                                      detail::Spelled<detail::wgmma_tail(Op, false)>>(
      detail::RegisterAccess::values(d), a, b, accumulate, metadata);
#else
  detail::MmaOperands operands = detail::describe_wgmma(Op, d, b, accumulate, metadata);
  operands.a_descriptor = a.bits();
  operands.a_lease = a.lease.id;
  detail::simulator().wgmma(operands, site);
#endif
}

// The same with A in the four registers of `a` from `first` on.
template <MmaOp Op, class T, int N, int Count>
TILEPIPE_DEVICE void wgmma(Registers<T, N>& d, const Registers<u32, Count>& a, int first,
                           MatrixDescriptor b, bool accumulate, u32 metadata = 0,
                           Site site = Site::here()) {
  detail::check_accumulator<Op, T, N>();
  require_inside(first >= 0 && first + 4 <= Count, "A's fragment is outside its registers", site);
  const u32* fragment = detail::RegisterAccess::values(a) + first;
#if TILEPIPE_GPU
  detail::WgmmaAsm<N>::template issue<detail::Spelled<detail::wgmma_head(Op)>,
                                      detail::Spelled<detail::wgmma_name(Op)>,
                                      detail::Spelled<detail::wgmma_tail(Op, true)>>(
      detail::RegisterAccess::values(d), fragment, b, accumulate, metadata);
#else
  detail::MmaOperands operands = detail::describe_wgmma(Op, d, b, accumulate, metadata);
  operands.a = fragment;
  operands.a_state = detail::RegisterAccess::state(a);
  detail::simulator().wgmma(operands, site);
#endif
}

// Closes a group of MMAs.
TILEPIPE_DEVICE void wgmma_commit(Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kMma, detail::probe_clock());
#else
  detail::simulator().wgmma_commit(site);
#endif
}

// Waits until all but `Pending` groups have finished, reading their operands included.
template <int Pending> TILEPIPE_DEVICE void wgmma_wait(Site site = Site::here()) {
#if TILEPIPE_GPU
  const u64 begin = detail::probe_clock();
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kMmaWait, begin);
#else
  detail::simulator().wgmma_wait(Pending, site);
#endif
}

// The same, before `result` is read: without it the compiler may move that read above the wait.
template <int Pending, class T, int N>
TILEPIPE_DEVICE void wgmma_wait(Registers<T, N>& result, Site site = Site::here()) {
  wgmma_wait<Pending>(site);
  pin(result);
}

}  // namespace tilepipe::isa
