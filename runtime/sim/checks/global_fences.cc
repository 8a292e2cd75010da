#include <algorithm>

#include <tilepipe/runtime/sim/checks/global_fences.h>

namespace tilepipe::sim {

void GlobalFences::add(Knowledge& thread) {
  fences_[{thread.now.cluster, thread.now.actor}].push_back(thread);
  ++thread.now.step;
}

bool GlobalFences::cover(Moment store, std::span<const Knowledge> witnesses) const {
  // Of one thread's fences, the last that is known covers the most.
  const auto covers = [&](const auto& entry) {
    const std::vector<Knowledge>& fences = entry.second;
    const auto unknown = std::ranges::partition_point(fences, [&](const Knowledge& before) {
      return all_know(witnesses, {before.now.cluster, before.now.actor, before.now.step + 1});
    });
    return unknown != fences.begin() && unknown[-1].knows(store);
  };
  // The two ends of the chain spare most searches.
  for (const Moment end : {store, witnesses[0].now}) {
    const auto found = fences_.find({end.cluster, end.actor});
    if (found != fences_.end() && covers(*found)) return true;
  }
  return std::ranges::any_of(fences_, covers);
}

}  // namespace tilepipe::sim
