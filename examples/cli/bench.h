// `tilepipe bench`. docs/performance.md has its suites and its method.
#pragma once

#include <string>
#include <vector>

#include "commands.h"

namespace tilepipe::cli {

struct BenchFlags {
  DeviceFlags device;
  std::vector<std::string> suites;  // None is "all" on a GPU, and "sim" on the simulator.
  bool small = false;
  std::vector<std::string> peers;
  std::vector<std::string> from;
  std::string csv;
  std::string chart;
  int timeout_seconds = 0;  // 0 chooses by the device.
};

std::vector<std::string> bench_suites();

// The process must not have opened a GPU or started a thread, since it forks.
absl::Status run_bench(const BenchFlags& flags);

}  // namespace tilepipe::cli
