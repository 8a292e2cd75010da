// How a device is opened, and what it is.
#pragma once

#include <functional>
#include <string>

#include <tilepipe/layout/base.h>

namespace tilepipe {

struct DeviceOptions {
  // Collect a `Timeline` of every launch. On a GPU this implies `debug`.
  bool trace = false;

  // For a GPU:
  int ordinal = 0;
  // Kernels are built with bounded barrier waits, and each launch waits for its kernel. A hang
  // ends in a `Report` after twice the limit; the process's CUDA context is then lost.
  bool debug = false;
  double wait_limit_seconds = 2;

  // For the simulator:
  int sms = 132;
  u64 seed = 0;  // Picks the schedule; the same seed replays it.
  // Races, fences, phases and unwritten memory. Deadlocks and faults are reported either way.
  bool checks = true;
  int host_threads = 0;  // 0 chooses from the host's cores.
  // Told the share of a launch's blocks that have ended. It must not use the device.
  std::function<void(double)> progress = nullptr;
};

struct DeviceInfo {
  std::string name;  // "NVIDIA H100 80GB HBM3", or "sim:sm90".
  std::string arch;  // "sm_90a", "sm_100a" or "sm_120a"
  bool simulated = false;
  bool probed = false;  // Its kernels are built for debugging and tracing.
  int sms = 0;
  int smem_bytes = 0;  // The most shared memory that a block may have.
};

}  // namespace tilepipe
