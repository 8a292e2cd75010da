// Copies of contiguous bytes between global and shared memory (cp.async.bulk), which need no tensor
// map. One thread issues each. They are TMA's work, and so follow its rules for barriers, groups
// and proxy fences.
//
//   isa::mbarrier_arrive_expect_tx(full, 512);
//   isa::bulk_load(row, source + first, 512, full);
#pragma once

#include <tilepipe/runtime/isa/memory.h>
#include <tilepipe/runtime/isa/operands.h>
#include <tilepipe/runtime/isa/probe.h>
#include <tilepipe/runtime/isa/ptx_text.h>

namespace tilepipe::isa {
namespace detail {

template <TmaReduce Reduce, class T> constexpr DType reduced_type() {
  if constexpr (Reduce == TmaReduce::kNone) {
    return DType::kU8;
  } else {
    return kDTypeOf<T>;
  }
}

#if TILEPIPE_GPU
// On SM120 the cluster form compiles to a call, for which ptxas drops `setmaxnreg`.
#if __CUDA_ARCH__ >= 1200
#define TILEPIPE_BULK_DESTINATION "shared::cta"
#else
#define TILEPIPE_BULK_DESTINATION "shared::cluster"
#endif

constexpr Text bulk_store_name(TmaReduce reduce, DType type) {
  if (reduce == TmaReduce::kNone) return Text{} + "cp.async.bulk.global.shared::cta.bulk_group";
  const char* const ops[] = {"", "add.", "min.", "max.", "and.", "or.", "xor."};
  const bool adds = reduce == TmaReduce::kAdd;
  const bool is_signed = !adds && (type == DType::kI32 || type == DType::kI64);
  const char* kind = type == DType::kBf16       ? "bf"
                     : is_float(type)           ? "f"
                     : reduce > TmaReduce::kMax ? "b"
                     : is_signed                ? "s"
                                                : "u";
  return Text{} + "cp.reduce.async.bulk.global.shared::cta.bulk_group." +
         ops[static_cast<int>(reduce)] + (adds && size_of(type) == 2 ? "noftz." : "") + kind +
         8 * size_of(type);
}
#endif

}  // namespace detail

// Copies `bytes` into this block's shared memory, and credits them to `barrier`. Both addresses and
// the count are multiples of 16, and nothing is clipped.
template <class T>
TILEPIPE_DEVICE void bulk_load(SharedPtr<T> to, GlobalPtr<const detail::Operand<T>> from, u32 bytes,
                               u32 barrier, Site site = Site::here()) {
  static_assert(!tilepipe::detail::kConst<T>, "A bulk load needs memory that this role produces.");
#if TILEPIPE_GPU
  asm volatile("cp.async.bulk." TILEPIPE_BULK_DESTINATION
               ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to.address),
               "l"(from.address), "r"(bytes), "r"(barrier)
               : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kLoad, detail::probe_clock(), barrier);
#else
  detail::simulator().tma_load({.shared = to.address,
                                .lease = to.lease.id,
                                .barrier = barrier,
                                .bulk = {from.address, bytes}},
                               site);
#endif
}

// Copies `bytes` to global memory, or reduces each element into it atomically. It joins the group
// that `tma_store_commit` closes. Both addresses and the count are multiples of 16. An f32 addition
// flushes subnormals to zero.
template <TmaReduce Reduce = TmaReduce::kNone, class T>
TILEPIPE_DEVICE void bulk_store(GlobalPtr<T> to, SharedPtr<const detail::Operand<T>> from,
                                u32 bytes, Site site = Site::here()) {
  constexpr DType kType = detail::reduced_type<Reduce, T>();
  static_assert(!tilepipe::detail::kConst<T>,
                "A bulk store needs global memory that is not const.");
  static_assert(detail::has_bulk_reduction(Reduce, kType),
                "A bulk store reduces integers of 32 or 64 bits in every way, f16 and bf16 by add, "
                "min and max, and f32 and f64 by add.");
#if TILEPIPE_GPU
  asm volatile("%3 [%0], [%1], %2;" ::"l"(to.address), "r"(from.address), "r"(bytes),
               "C"(detail::Spelled<detail::bulk_store_name(Reduce, kType)>::kChars)
               : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kStore, detail::probe_clock());
#else
  detail::simulator().tma_store({.shared = from.address,
                                 .lease = from.lease.id,
                                 .reduce = Reduce,
                                 .bulk = {to.address, bytes, kType}},
                                site);
#endif
}

#undef TILEPIPE_BULK_DESTINATION

}  // namespace tilepipe::isa
