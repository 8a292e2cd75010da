// Tiled copies between global and shared memory (cp.async.bulk.tensor). One thread issues each.
// Coordinates are in elements, innermost dimension first, and the map must be in `Params`.
#pragma once

#include <tilepipe/runtime/isa/memory.h>
#include <tilepipe/runtime/isa/operands.h>
#include <tilepipe/runtime/isa/probe.h>
#include <tilepipe/runtime/isa/ptx_text.h>

namespace tilepipe::isa {
namespace detail {

#if TILEPIPE_GPU
// Every rank passes five coordinates as c0 to c4; this names the ones it has.
constexpr Text coordinate_list(int rank) {
  Text list = Text{} + "{c0";
  for (int i = 1; i < rank; ++i) list = list + ", c" + i;
  return list + "}";
}

constexpr Text store_name(int rank, TmaReduce reduce) {
  const char* const names[] = {"", ".add", ".min", ".max", ".and", ".or", ".xor"};
  return Text{} + (reduce == TmaReduce::kNone ? "cp" : "cp.reduce") + ".async.bulk.tensor." + rank +
         "d.global.shared::cta" + names[static_cast<int>(reduce)] + ".bulk_group";
}

template <int Rank> constexpr int coordinate(const int (&coords)[Rank], int i) {
  return i < Rank ? coords[i < Rank ? i : 0] : 0;
}

// On SM120 the cluster form compiles to a call, for which ptxas drops `setmaxnreg`.
#if __CUDA_ARCH__ >= 1200
#define TILEPIPE_TMA_DESTINATION "shared::cta"
#else
#define TILEPIPE_TMA_DESTINATION "shared::cluster"
#endif
#define TILEPIPE_TMA_COORDINATES                                                                  \
  "{.reg .b32 c<5>; mov.b32 c0, %0; mov.b32 c1, %1; mov.b32 c2, %2; mov.b32 c3, %3; mov.b32 c4, " \
  "%4;\n"
#define TILEPIPE_TMA_OPERANDS                                                 \
  "r"(detail::coordinate(coords, 0)), "r"(detail::coordinate(coords, 1)),     \
      "r"(detail::coordinate(coords, 2)), "r"(detail::coordinate(coords, 3)), \
      "r"(detail::coordinate(coords, 4)),                                     \
      "C"(detail::Spelled<detail::coordinate_list(Rank)>::kChars), "l"(&map), "r"(tile.address)
#else
template <class T, int Rank>
TensorCopy describe_copy(const TensorMap& map, const int (&coords)[Rank], SharedPtr<T> tile) {
  static_assert(Rank <= 5, "A tensor map has at most 5 dimensions.");
  TensorCopy copy{.map = &map, .rank = Rank, .shared = tile.address, .lease = tile.lease.id};
  for (int i = 0; i < Rank; ++i) copy.coords[i] = coords[i];
  return copy;
}
#endif

}  // namespace detail

// Starts to fetch a tensor map, so that its first copy waits less.
TILEPIPE_DEVICE void prefetch_tensormap([[maybe_unused]] const TensorMap& map) {
#if TILEPIPE_GPU
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
#endif
}

// Fills `tile` with the map's box at `coords`, and credits the whole box's bytes to `barrier`. What
// is outside the tensor, on either side of any of its 1 to 5 dimensions, arrives as zeros.
template <class T, int Rank>
TILEPIPE_DEVICE void tma_load(SharedPtr<T> tile, const TensorMap& map, const int (&coords)[Rank],
                              u32 barrier, Site site = Site::here()) {
  static_assert(!tilepipe::detail::kConst<T>, "A TMA load needs a tile that this role produces.");
#if TILEPIPE_GPU
  asm volatile(
      TILEPIPE_TMA_COORDINATES
      "cp.async.bulk.tensor.%9d." TILEPIPE_TMA_DESTINATION
      ".global.mbarrier::complete_tx::bytes [%7], [%6, %5], [%8];}" ::TILEPIPE_TMA_OPERANDS,
      "r"(barrier), "n"(Rank)
      : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kLoad, detail::probe_clock(), barrier);
#else
  detail::TensorCopy copy = detail::describe_copy(map, coords, tile);
  copy.barrier = barrier;
  detail::simulator().tma_load(copy, site);
#endif
}

// With a hint for L2, as each of the copies below has too.
template <class T, int Rank>
TILEPIPE_DEVICE void tma_load(SharedPtr<T> tile, const TensorMap& map, const int (&coords)[Rank],
                              u32 barrier, [[maybe_unused]] L2Policy policy,
                              Site site = Site::here()) {
  static_assert(!tilepipe::detail::kConst<T>, "A TMA load needs a tile that this role produces.");
#if TILEPIPE_GPU
  asm volatile(TILEPIPE_TMA_COORDINATES
               "cp.async.bulk.tensor.%9d." TILEPIPE_TMA_DESTINATION
               ".global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%7], [%6, %5], [%8], %10;}" ::TILEPIPE_TMA_OPERANDS,
               "r"(barrier), "n"(Rank), "l"(bits_of(policy))
               : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kLoad, detail::probe_clock(), barrier);
#else
  tma_load(tile, map, coords, barrier, site);
#endif
}

// The same into each block of the cluster whose bit is in `block_mask`, each with its own barrier.
// SM120 has no multicast.
template <class T, int Rank>
TILEPIPE_DEVICE void tma_load_multicast(SharedPtr<T> tile, const TensorMap& map,
                                        const int (&coords)[Rank], u32 barrier, u16 block_mask,
                                        Site site = Site::here()) {
  static_assert(!tilepipe::detail::kConst<T>, "A TMA load needs a tile that this role produces.");
#if TILEPIPE_GPU
  // ptxas would let it pass.
  static_assert(__CUDA_ARCH__ < 1200 || tilepipe::detail::kNever<T>,
                "SM120 has no TMA multicast: use a cluster of 1.");
  asm volatile(TILEPIPE_TMA_COORDINATES
               "cp.async.bulk.tensor.%9d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%7], [%6, %5], [%8], %10;}" ::TILEPIPE_TMA_OPERANDS,
               "r"(barrier), "n"(Rank), "h"(block_mask)
               : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kLoad, detail::probe_clock(), barrier);
#else
  require(block_mask != 0, "a multicast names no block", site);
  detail::TensorCopy copy = detail::describe_copy(map, coords, tile);
  copy.barrier = barrier;
  copy.block_mask = block_mask;
  detail::simulator().tma_load(copy, site);
#endif
}

// The same with a hint for L2.
template <class T, int Rank>
TILEPIPE_DEVICE void tma_load_multicast(SharedPtr<T> tile, const TensorMap& map,
                                        const int (&coords)[Rank], u32 barrier, u16 block_mask,
                                        [[maybe_unused]] L2Policy policy,
                                        Site site = Site::here()) {
  static_assert(!tilepipe::detail::kConst<T>, "A TMA load needs a tile that this role produces.");
#if TILEPIPE_GPU
  static_assert(__CUDA_ARCH__ < 1200 || tilepipe::detail::kNever<T>,
                "SM120 has no TMA multicast: use a cluster of 1.");
  asm volatile(
      TILEPIPE_TMA_COORDINATES
      "cp.async.bulk.tensor.%9d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%7], [%6, %5], [%8], %10, %11;}" ::TILEPIPE_TMA_OPERANDS,
      "r"(barrier), "n"(Rank), "h"(block_mask), "l"(bits_of(policy))
      : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kLoad, detail::probe_clock(), barrier);
#else
  tma_load_multicast(tile, map, coords, barrier, block_mask, site);
#endif
}

// Writes `tile` to the map's box at `coords`. Rows are clipped in whole 16-byte pieces, so a row
// whose length is no multiple of 16 bytes is overrun. The box may hang over the tensor's end, but
// no coordinate may be negative. A reduction is atomic for each element, so those of several blocks
// need no order.
template <TmaReduce Reduce = TmaReduce::kNone, class T, int Rank>
TILEPIPE_DEVICE void tma_store(const TensorMap& map, const int (&coords)[Rank], SharedPtr<T> tile,
                               Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile(TILEPIPE_TMA_COORDINATES "%8 [%6, %5], [%7];}" ::TILEPIPE_TMA_OPERANDS,
               "C"(detail::Spelled<detail::store_name(Rank, Reduce)>::kChars)
               : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kStore, detail::probe_clock());
#else
  detail::TensorCopy copy = detail::describe_copy(map, coords, tile);
  copy.reduce = Reduce;
  detail::simulator().tma_store(copy, site);
#endif
}

// The same with a hint for L2.
template <TmaReduce Reduce = TmaReduce::kNone, class T, int Rank>
TILEPIPE_DEVICE void tma_store(const TensorMap& map, const int (&coords)[Rank], SharedPtr<T> tile,
                               [[maybe_unused]] L2Policy policy, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile(TILEPIPE_TMA_COORDINATES
               "%8.L2::cache_hint [%6, %5], [%7], %9;}" ::TILEPIPE_TMA_OPERANDS,
               "C"(detail::Spelled<detail::store_name(Rank, Reduce)>::kChars), "l"(bits_of(policy))
               : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kStore, detail::probe_clock());
#else
  tma_store<Reduce>(map, coords, tile, site);
#endif
}

// Closes a group of this thread's stores.
TILEPIPE_DEVICE void tma_store_commit() {
#if TILEPIPE_GPU
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
#else
  detail::simulator().tma_store_commit();
#endif
}

// Waits until all but `Pending` of this thread's groups have read their shared memory.
template <int Pending> TILEPIPE_DEVICE void tma_store_wait_read(Site site = Site::here()) {
#if TILEPIPE_GPU
  const u64 begin = detail::probe_clock();
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kStoreWait, begin);
#else
  detail::simulator().tma_store_wait(Pending, true, site);
#endif
}

// Waits until all but `Pending` of this thread's groups have written global memory.
template <int Pending> TILEPIPE_DEVICE void tma_store_wait(Site site = Site::here()) {
#if TILEPIPE_GPU
  const u64 begin = detail::probe_clock();
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory");
  detail::probe_event(detail::ProbeTrace::Kind::kStoreWait, begin);
#else
  detail::simulator().tma_store_wait(Pending, false, site);
#endif
}

#undef TILEPIPE_TMA_DESTINATION
#undef TILEPIPE_TMA_COORDINATES
#undef TILEPIPE_TMA_OPERANDS

}  // namespace tilepipe::isa
