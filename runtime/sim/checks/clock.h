// Vector clocks: how the simulator knows what happens before what.
//
// An actor is a thread, a barrier, or a queue of asynchronous work, and counts its own steps. A
// clock holds, for each actor, the latest step that is sure to be over.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include <tilepipe/layout/base.h>

namespace tilepipe::sim {

// One step of one actor. Actors are numbered within their cluster, and steps start at 1.
struct Moment {
  u32 cluster = 0;
  u32 actor = 0;
  u32 step = 0;
};

class Clock {
 public:
  u32 at(u32 actor) const { return actor < own_.size() ? own_[actor] : 0; }
  u32 at(u32 other_cluster, u32 actor) const;
  void raise(u32 actor, u32 step);
  void join(const Clock& other);

  // A clock in global memory belongs to no cluster. These convert to and from that form.
  Clock exported(u32 own_cluster) const;
  Clock imported(u32 own_cluster) const;

 private:
  using Steps = std::vector<u32>;
  static void join_steps(Steps& into, const Steps& from);

  Steps own_;
  std::map<u32, std::shared_ptr<const Steps>> others_;
};

// Threads that have just met know the same, so they share one clock, which is never changed.
using SharedClock = std::shared_ptr<const Clock>;

// What one thread knows at one point.
struct Knowledge {
  SharedClock seen;
  Moment now;

  bool knows(Moment moment) const {
    if (moment.cluster != now.cluster) return seen->at(moment.cluster, moment.actor) >= moment.step;
    return (moment.actor == now.actor ? now.step : seen->at(moment.actor)) >= moment.step;
  }
  void add_to(Clock& clock) const {
    clock.join(*seen);
    clock.raise(now.actor, now.step);
  }
};

inline bool all_know(std::span<const Knowledge> witnesses, Moment moment) {
  return std::ranges::all_of(witnesses, [&](const Knowledge& w) { return w.knows(moment); });
}

// Joins shared clocks. The lanes of a warp ask for the same join one after another.
class ClockJoiner {
 public:
  const SharedClock& join(const SharedClock& a, const SharedClock& b);

 private:
  SharedClock a_;
  SharedClock b_;
  SharedClock joined_;
};

// Collects what many threads know, skipping a clock that it has just taken.
class ClockCollector {
 public:
  void add(const Knowledge& knowledge) {
    if (knowledge.seen != last_) clock_.join(*(last_ = knowledge.seen));
    clock_.raise(knowledge.now.actor, knowledge.now.step);
  }
  Clock& clock() { return clock_; }
  SharedClock share() const { return std::make_shared<const Clock>(clock_); }

 private:
  Clock clock_;
  SharedClock last_;
};

}  // namespace tilepipe::sim
