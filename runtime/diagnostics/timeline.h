// What each role of a kernel's first blocks did, and when. A device opened with `trace` collects
// one for each launch.
//
//   std::vector<Timeline> launches = device.take_timelines();
//   write(to_perfetto_json(launches));  // Opens at ui.perfetto.dev
//   std::puts(launches.back().summary().c_str());
#pragma once

#include <span>
#include <string>
#include <vector>

#include <tilepipe/layout/base.h>

namespace tilepipe {

struct Timeline {
  enum class Activity : u8 { kWait, kCopy, kMma };

  struct Span {
    int block = 0;
    int warp = 0;  // Of each role, the first warp in each warpgroup is followed.
    std::string role;
    Activity activity = Activity::kWait;
    std::string name;
    std::string supplier;  // For a wait: the role or the unit that ends it.
    u64 begin = 0;         // In cycles.
    u64 end = 0;
  };

  // The shared-memory accesses of one source line, each counted once for a warp.
  struct BankUse {
    std::string file;
    int line = 0;
    u64 accesses = 0;
    u64 conflicts = 0;  // Passes over the banks beyond those that the bytes need.
  };

  // How much of a role's time goes to waiting for one supplier.
  struct Starvation {
    std::string role;
    std::string supplier;
    double share = 0;
  };

  std::string kernel;
  // The simulator's cycles follow a rough model: they show order and dependence, not speed.
  bool logical_time = true;
  double cycles_per_us = 1000;
  bool truncated = false;  // The launch had more spans than are kept.
  std::vector<Span> spans;
  std::vector<BankUse> bank_use;  // Simulator only, over all blocks; the worst first.

  // The largest share first.
  std::vector<Starvation> starvation() const;
  std::string summary() const;
};

// The Trace Event format, with the launches one after another.
std::string to_perfetto_json(std::span<const Timeline> launches);

}  // namespace tilepipe
