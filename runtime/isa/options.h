// A module's options as its kernels see them, and the loop that obeys `max_unroll`.
//
//   if constexpr (kModuleOptions.deterministic == DeterministicMode::kNotGuaranteed) { ... }
//   for_range<8>([&](int i) { sum += (row + i).load(); });
//
// A kernel that is compiled into a program sees the defaults.
#pragma once

#include <tilepipe/runtime/isa/backend.h>

namespace tilepipe {

// Each promises all that those before it do.
enum class DeterministicMode : u8 {
  kNotGuaranteed = 0,  // Hardware atomics.
  kRunToRun = 1,       // The same bits on every run, on one architecture.
  kGpuToGpu = 2,       // The same order of reduction on every architecture.
};

// `ModuleOptions` describes these.
struct CompiledOptions {
  int max_unroll = 16;
  bool enable_backward = true;
  bool enable_mathdx_gemm = true;
  bool enable_mathdx_solver = true;
  bool enable_mathdx_fft = true;
  DeterministicMode deterministic = DeterministicMode::kNotGuaranteed;
  int deterministic_max_records = 0;
  int block_dim = 256;
  bool default_grid_stride = true;
};

#ifdef TILEPIPE_MODULE_OPTIONS
inline constexpr CompiledOptions kModuleOptions{TILEPIPE_MODULE_OPTIONS};
#else
inline constexpr CompiledOptions kModuleOptions{};
#endif

// Whether the adjoint of kernel K is built: by its own `kEnableBackward`, else as its module says.
template <class K> constexpr bool backward_enabled() {
  if constexpr (requires { K::kEnableBackward; }) {
    return K::kEnableBackward;
  } else {
    return kModuleOptions.enable_backward;
  }
}

// Calls `body(i)` for i from 0 to Trips - 1. A GPU build unrolls the loop wholly if Trips is at
// most `max_unroll`, and otherwise not at all.
template <int Trips, class Body> TILEPIPE_DEVICE void for_range(Body&& body) {
  // NOLINTNEXTLINE(bugprone-branch-clone): they differ on a GPU.
  if constexpr (Trips <= kModuleOptions.max_unroll) {
    TILEPIPE_UNROLL
    for (int i = 0; i < Trips; ++i) body(i);
  } else {
    TILEPIPE_NO_UNROLL
    for (int i = 0; i < Trips; ++i) body(i);
  }
}

}  // namespace tilepipe
