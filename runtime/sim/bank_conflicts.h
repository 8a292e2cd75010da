// Counts shared-memory bank conflicts for each source line.
#pragma once

#include <array>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include <tilepipe/runtime/sim/timeline.h>

namespace tilepipe::sim {

// Lanes run one after another here, so the n-th access of each lane at a line, since the warp last
// met, is taken to be one instruction.
class BankCounter {
 public:
  void add(const void* warp, int lane, u32 address, u32 bytes, Site site);
  // The warp has met, or has ended.
  void close(const void* warp);
  // The worst first.
  std::vector<Timeline::BankUse> totals() const;

 private:
  using Line = std::pair<std::string_view, int>;
  struct LaneAccess {
    u32 address;
    u32 bytes;
  };
  using Lanes = std::array<std::vector<LaneAccess>, 32>;

  static u64 conflicts_of(const Lanes& lanes, size_t turn);

  std::map<const void*, std::map<Line, Lanes>> open_;
  std::map<Line, Timeline::BankUse> totals_;
};

}  // namespace tilepipe::sim
