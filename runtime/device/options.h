// How a device is opened, and what it is.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <tilepipe/layout/base.h>

namespace tilepipe {

// For `DeviceContext::open`.
struct DeviceOptions {
  // Collect a `Timeline` of every launch. On a GPU this implies `debug`.
  bool trace = false;

  // For a GPU, and but for the ordinal, for a `ptx:` device:
  int ordinal = 0;
  // Kernels are built with bounded barrier waits, and each launch waits for its kernel. A hang
  // ends in a `Report` after twice the limit; the process's CUDA context is then lost.
  bool debug = false;
  double wait_limit_seconds = 2;

  // For `sim:` and `ptx:` devices:
  int sms = 132;
  u64 seed = 0;  // Picks the schedule; the same seed replays it.
  // Races, fences, phases and unwritten memory. Deadlocks and faults are reported either way.
  bool checks = true;
  int host_threads = 0;  // 0 chooses from the host's cores.
  // Told the share of a launch's blocks that have ended. It must not use the device.
  std::function<void(double)> progress = nullptr;

  // Collect a `Profile` of every launch. Only a `ptx:` device can.
  bool profile = false;

  // For the foreign kernels of a `ptx:` device:
  std::vector<std::string> suppress = {};  // Each as `Suppression::parse` takes it.
  // A thread that branches backward more often than this is taken to be in an endless loop.
  i64 loop_limit = i64{1} << 22;
};

// What `DeviceContext::info` gives.
struct DeviceInfo {
  std::string name;        // "NVIDIA H100 80GB HBM3", or "sim:sm90".
  std::string arch;        // "sm_90a", "sm_100a" or "sm_120a"
  bool simulated = false;  // A `sim:` or a `ptx:` device.
  bool probed = false;     // Its kernels are built for debugging and tracing.
  int sms = 0;
  int smem_bytes = 0;  // The most shared memory that a block may have.
  bool ptx = false;    // Simulated, and it runs the PTX that was compiled for the GPU.

  // Whether its kernels are the host compiler's build.
  bool runs_host_code() const { return simulated && !ptx; }
};

}  // namespace tilepipe
