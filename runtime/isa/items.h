// Per-item kernels: the kernel says what to do for one item, and `Kernel::launch_items` how many
// items there are. Blocks have the module's `block_dim` threads.
//
//   struct Scale {                                 // A thread to an item
//     struct Params { GlobalPtr<float> x; };
//     TILEPIPE_DEVICE static void item(const Params& p, i64 i);
//   };
//   struct Factor {                                // A whole block to an item
//     struct Params { ... };
//     struct Smem { ... };
//     TILEPIPE_DEVICE static void block_item(const Params& p, i64 i, Smem& smem);
//   };
//
// `static constexpr bool kGridStride` in either overrides the module's `default_grid_stride`.
#pragma once

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/options.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe::isa::detail {

template <class K>
concept HasThreadItems = requires { &K::item; };
template <class K>
concept HasBlockItems = requires { &K::block_item; };

struct GridPlace {
  i64 block = 0;
  i64 blocks = 0;
};

// Only a lean launch spills into y and z.
template <bool GridStride> TILEPIPE_DEVICE GridPlace grid_place() {
#if TILEPIPE_GPU
  if constexpr (!GridStride) {
    const i64 row = i64{blockIdx.z} * gridDim.y + blockIdx.y;
    return {row * gridDim.x + blockIdx.x, i64{gridDim.x} * gridDim.y * gridDim.z};
  }
#endif
  return {block_index(), block_count()};
}

// Calls `body` with each item below `count` that falls to `slot`, of the `slots` in each block.
template <bool GridStride, class Body>
TILEPIPE_DEVICE void visit_items(GridPlace place, int slot, int slots, i64 count, Body&& body) {
  const i64 first = place.block * slots + slot;
  if constexpr (GridStride) {
    TILEPIPE_NO_UNROLL
    for (i64 i = first; i < count; i += place.blocks * slots) body(i);
  } else if (first < count) {
    body(first);
  }
}

template <class K> constexpr bool grid_stride_of() {
  if constexpr (requires { K::kGridStride; }) {
    return K::kGridStride;
  } else {
    return kModuleOptions.default_grid_stride;
  }
}

template <class K> struct SmemOf {
  struct Type {};
};
template <class K>
  requires requires { typename K::Smem; }
struct SmemOf<K> {
  using Type = typename K::Smem;
};

// The ordinary kernel that runs K's items.
template <class K> struct ItemLoop {
  static_assert(HasThreadItems<K> != HasBlockItems<K>,
                "A per-item kernel has either item or block_item, not both.");
  // `Kernel::launch_items` lays these out by hand.
  struct Params {
    typename K::Params own;
    i64 count;
  };
  using Smem = typename SmemOf<K>::Type;
  static constexpr BlockShape kShape{.threads = kModuleOptions.block_dim};
  static constexpr ItemFacts kItems{HasBlockItems<K> ? 1 : kModuleOptions.block_dim,
                                    sizeof(typename K::Params), grid_stride_of<K>()};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    constexpr bool kLoops = grid_stride_of<K>();
    const GridPlace place = grid_place<kLoops>();
    // Left to itself, nvcc calls a large lambda, and passes the params through local memory.
    if constexpr (HasBlockItems<K>) {
      visit_items<kLoops>(place, 0, 1, p.count, [&](i64 i) __attribute__((always_inline)) {
        // This item uses the shared memory that slower threads may still need for the last one.
        if (i != place.block) sync_block();
        K::block_item(p.own, i, smem);
      });
    } else {
      constexpr int kThreads = kModuleOptions.block_dim;
      visit_items<kLoops>(place, thread_index(), kThreads, p.count,
                          [&](i64 i) __attribute__((always_inline)) { K::item(p.own, i); });
    }
  }
};

template <class K>
concept HasItems = !requires { &K::run; } && (HasThreadItems<K> || HasBlockItems<K>);

// K itself, or the loop over its items.
template <class K> using Launchable = tilepipe::detail::Select<HasItems<K>, ItemLoop<K>, K>;

}  // namespace tilepipe::isa::detail
