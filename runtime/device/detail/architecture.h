// What differs between the GPUs that tilepipe runs on.
#pragma once

#include <array>
#include <string_view>

#include <tilepipe/runtime/isa/backend.h>

namespace tilepipe::detail {

struct Architecture {
  const char* simulator = "";    // The names that open it as a simulated device, which runs the
  const char* interpreter = "";  // host compiler's build of a kernel or the GPU's PTX.
  const char* target = "";       // What kernels are compiled for.
  int major = 0;                 // The compute capability is `major`.0.

  int smem_bytes = kMaxSmemBytes;  // Of one block.
  int threads_per_sm = 2048;
  int blocks_per_sm = 32;

  bool wgmma = false;
  bool multicast = false;
  bool tensor_memory = false;  // And the tcgen05 instructions.
  bool narrow_moves = false;   // ldmatrix and TMA that spread fp4 over bytes.
  bool narrow_mma = false;     // mma.sync on fp8, fp6 and fp4, with or without block scales.
  bool cluster_launch_control = false;
  bool marks_large_tensors = false;  // See `kLargeTensorBit`.
};

inline constexpr std::array kArchitectures{Architecture{.simulator = "sim:sm90",
                                                        .interpreter = "ptx:sm90",
                                                        .target = "sm_90a",
                                                        .major = 9,
                                                        .wgmma = true,
                                                        .multicast = true},
                                           Architecture{.simulator = "sim:sm100",
                                                        .interpreter = "ptx:sm100",
                                                        .target = "sm_100a",
                                                        .major = 10,
                                                        .multicast = true,
                                                        .tensor_memory = true,
                                                        .narrow_moves = true,
                                                        .cluster_launch_control = true,
                                                        .marks_large_tensors = true},
                                           Architecture{.simulator = "sim:sm120",
                                                        .interpreter = "ptx:sm120",
                                                        .target = "sm_120a",
                                                        .major = 12,
                                                        .smem_bytes = kSm120SmemBytes,
                                                        .threads_per_sm = 1536,
                                                        .blocks_per_sm = 24,
                                                        .narrow_moves = true,
                                                        .narrow_mma = true,
                                                        .cluster_launch_control = true,
                                                        .marks_large_tensors = true}};

// By its target, or the name of one of its simulated devices. Null for any other name.
constexpr const Architecture* find_architecture(std::string_view name) {
  for (const Architecture& each : kArchitectures) {
    if (name == each.target || name == each.simulator || name == each.interpreter) return &each;
  }
  return nullptr;
}

}  // namespace tilepipe::detail
