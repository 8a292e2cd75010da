#include <algorithm>

#include <tilepipe/runtime/sim/checks/load_log.h>

namespace tilepipe::sim {

void LoadLog::load(int lane, u32 step, u32 meetings) {
  std::vector<Mark>& loads = loads_[lane];
  if (loads.empty() || loads.back().meetings != meetings) loads.push_back({step, meetings});
  drained_by_ = meetings + 1;
}

void LoadLog::drain(int lane, Moment& now, u32 meetings) {
  std::vector<Mark>& drains = drains_[lane];
  if ((drains.empty() ? 0 : drains.back().meetings) < drained_by_)
    drains.push_back({++now.step, meetings});
}

u32 LoadLog::meetings_before(int lane, Moment load) const {
  return std::ranges::upper_bound(loads_[lane], load.step, {}, &Mark::step)[-1].meetings;
}

bool LoadLog::has_known_twin(int lane, Moment load, std::span<const Knowledge> witnesses) const {
  const u32 meetings = meetings_before(lane, load);
  for (int other = 0; other < kWarpThreads; ++other) {
    const auto twin = std::ranges::lower_bound(loads_[other], meetings, {}, &Mark::meetings);
    if (other != lane && twin != loads_[other].end() && twin->meetings == meetings &&
        all_know(witnesses, {load.cluster, load.actor - lane + other, twin->step}))
      return true;
  }
  return false;
}

bool LoadLog::is_over(int lane, Moment load, std::span<const Knowledge> witnesses) const {
  const auto is_known = [&](int by, std::vector<Mark>::const_iterator drain) {
    return drain != drains_[by].end() &&
           all_know(witnesses, {load.cluster, load.actor - lane + by, drain->step});
  };
  if (is_known(lane, std::ranges::upper_bound(drains_[lane], load.step, {}, &Mark::step)))
    return true;
  const u32 meetings = meetings_before(lane, load);
  for (int other = 0; other < kWarpThreads; ++other) {
    if (is_known(other, std::ranges::upper_bound(drains_[other], meetings, {}, &Mark::meetings)))
      return true;
  }
  return false;
}

}  // namespace tilepipe::sim
