// Which backend a kernel is being compiled for, and the macros that differ between them.
//
// This folder is the instruction seam: one function to each instruction, which is inline PTX under
// nvcc and NVRTC and a call into the simulator under a host compiler.
#pragma once

#include <tilepipe/layout/base.h>

#ifdef __CUDACC__
#define TILEPIPE_GPU 1
#define TILEPIPE_DEVICE __device__ __forceinline__
#define TILEPIPE_UNROLL _Pragma("unroll")
#define TILEPIPE_NO_UNROLL _Pragma("unroll 1")
#define TILEPIPE_HOST_PRAGMA(text)
#else
#define TILEPIPE_GPU 0
// Marks a function that runs in a kernel. Lambdas and constexpr functions need no mark.
#define TILEPIPE_DEVICE inline
// Put before a loop that indexes registers: a run-time index would move them to local memory.
#define TILEPIPE_UNROLL
#define TILEPIPE_NO_UNROLL
// A pragma for the host's compiler alone. NVRTC warns of those that it does not know.
#define TILEPIPE_HOST_PRAGMA(text) _Pragma(#text)
#endif

namespace tilepipe {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kMaxBlockThreads = 1024;
inline constexpr int kMaxClusterBlocks = 8;
inline constexpr int kMaxSmemBytes = 227 * 1024;  // Of a block, on Hopper and SM100.
inline constexpr int kSm120SmemBytes = 99 * 1024;
inline constexpr int kRegistersPerSm = 65536;

// How a kernel is launched. Each kernel states its own as `kShape`.
struct BlockShape {
  int threads = kWarpgroupThreads;
  int cluster = 1;        // Blocks to a cluster.
  int blocks_per_sm = 1;  // The compiler limits registers so that this many fit.
  // The kernel calls `isa::griddepcontrol_wait` before it touches global memory, so it may start
  // while the kernel before it in the stream ends.
  bool overlaps_previous = false;

  // The registers that each thread starts with.
  constexpr int launch_registers() const {
    const int resident = round_up(threads * blocks_per_sm, kWarpgroupThreads);
    return min_of(kRegistersPerSm / resident / 8 * 8, 256);
  }
};

namespace isa::detail {

// How a per-item kernel is launched.
struct ItemFacts {
  int per_block = 0;     // 0 for any other kernel.
  int params_bytes = 0;  // Without the count, which follows them.
  bool grid_stride = false;
};

// What the host must know to launch a kernel. Every compiled kernel exports one.
struct KernelFacts {
  BlockShape shape;
  int smem_bytes = 0;
  int params_bytes = 0;
  ItemFacts items = {};
  bool backward = true;
};

}  // namespace isa::detail
}  // namespace tilepipe
