// How a kernel struct becomes something to launch. A kernel has:
//
//   struct Params { ... };                     // Copied from the host
//   struct Smem { ... };                       // Storage types from the pipeline layer
//   static constexpr BlockShape kShape{...};
//   TILEPIPE_DEVICE static void run(const Params& p, Smem& smem);
//
// A per-item kernel needs less; see items.h.
#pragma once

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/items.h>
#include <tilepipe/runtime/isa/simulator.h>
#include <tilepipe/runtime/isa/smem_path.h>

namespace tilepipe::isa::detail {

template <class Written> constexpr KernelFacts facts_of() {
  using K = Launchable<Written>;
  static_assert(
      requires { K::kShape; },
      "A kernel needs kShape and run, or a function item or block_item that is no template.");
  static_assert(sizeof(typename K::Smem) <= kMaxSmemBytes,
                "Tiles exceed shared memory: use fewer stages or a smaller tile.");
  static_assert(alignof(typename K::Smem) <= 1024,
                "Shared memory is aligned to 1024 bytes at most.");
  static_assert(sizeof(typename K::Params) <= 4096, "Params exceed 4096 bytes: pass a pointer.");
  KernelFacts facts{K::kShape,
                    __is_empty(typename K::Smem) ? 0 : static_cast<int>(sizeof(typename K::Smem)),
                    sizeof(typename K::Params)};
  if constexpr (HasItems<Written>) facts.items = K::kItems;
  facts.backward = backward_enabled<Written>();
  return facts;
}

#if TILEPIPE_GPU
template <class K> TILEPIPE_DEVICE void run_on_gpu(const typename K::Params& params) {
  extern __shared__ __align__(1024) u8 tilepipe_smem[];
  // Through a shuffle, or ptxas recomputes this address from its symbol between two MMAs.
  u32 base = static_cast<u32>(__cvta_generic_to_shared(tilepipe_smem));
  if constexpr (K::kShape.threads % kWarpThreads == 0) base = __shfl_sync(~0U, base, 0);
  __builtin_assume(base % 1024 == 0);
  K::run(params, *static_cast<typename K::Smem*>(__cvta_shared_to_generic(base)));
}

// Makes the translation unit a binary of one kernel.
#define TILEPIPE_EXPORT_KERNEL(...)                                                           \
  using TilepipeKernel = tilepipe::isa::detail::Launchable<__VA_ARGS__>;                      \
  extern "C" {                                                                                \
  __device__ tilepipe::isa::detail::KernelFacts tilepipe_facts =                              \
      tilepipe::isa::detail::facts_of<__VA_ARGS__>();                                         \
  __global__ __launch_bounds__(                                                               \
      TilepipeKernel::kShape.threads,                                                         \
      TilepipeKernel::kShape                                                                  \
          .blocks_per_sm) void tilepipe_kernel(const __grid_constant__ TilepipeKernel::Params \
                                                   params) {                                  \
    tilepipe::isa::detail::run_on_gpu<TilepipeKernel>(params);                                \
  }                                                                                           \
  }
#else
template <class K> void run_simulated(Simulator& simulator, const void* params, void* smem) {
  current_simulator = &simulator;
  K::run(*static_cast<const typename K::Params*>(params), *static_cast<typename K::Smem*>(smem));
}

template <class K>
inline constexpr SimulatedKernel kSimulated{facts_of<K>(), run_simulated<Launchable<K>>,
                                            find_in_smem<typename Launchable<K>::Smem>};

#define TILEPIPE_EXPORT_KERNEL(...)                              \
  extern "C" __attribute__((visibility("default")))              \
  const tilepipe::isa::detail::SimulatedKernel tilepipe_kernel = \
      tilepipe::isa::detail::kSimulated<__VA_ARGS__>;
#endif

}  // namespace tilepipe::isa::detail
