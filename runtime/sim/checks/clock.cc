#include <algorithm>

#include <tilepipe/runtime/sim/checks/clock.h>

namespace tilepipe::sim {

u32 Clock::at(u32 other_cluster, u32 actor) const {
  const auto found = others_.find(other_cluster);
  return found != others_.end() && actor < found->second->size() ? (*found->second)[actor] : 0;
}

void Clock::raise(u32 actor, u32 step) {
  if (actor >= own_.size()) own_.resize(actor + 1);
  own_[actor] = std::max(own_[actor], step);
}

void Clock::join_steps(Steps& into, const Steps& from) {
  if (into.empty()) {
    into = from;
    return;
  }
  if (into.size() < from.size()) into.resize(from.size());
  std::transform(from.begin(), from.end(), into.begin(), into.begin(),
                 [](u32 a, u32 b) { return std::max(a, b); });
}

void Clock::join(const Clock& other) {
  join_steps(own_, other.own_);
  for (const auto& [cluster, steps] : other.others_) {
    auto& mine = others_.try_emplace(cluster, steps).first->second;
    if (mine == steps) continue;
    Steps joined = *mine;
    join_steps(joined, *steps);
    if (joined == *steps) {
      mine = steps;
    } else {
      mine = std::make_shared<Steps>(std::move(joined));
    }
  }
}

Clock Clock::exported(u32 own_cluster) const {
  Clock result;
  result.others_ = others_;
  result.others_[own_cluster] = std::make_shared<const Steps>(own_);
  return result;
}

Clock Clock::imported(u32 own_cluster) const {
  Clock result = *this;
  if (const auto own = result.others_.extract(own_cluster)) result.own_ = *own.mapped();
  return result;
}

const SharedClock& ClockJoiner::join(const SharedClock& a, const SharedClock& b) {
  if (a != a_ || b != b_) {
    auto joined = std::make_shared<Clock>(*a);
    joined->join(*b);
    a_ = a;
    b_ = b;
    joined_ = std::move(joined);
  }
  return joined_;
}

}  // namespace tilepipe::sim
