// The proxy fences for global memory of one launch. PTX lets such a fence stand anywhere on the
// chain of order from a store to the copy that needs it, in whichever thread.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include <tilepipe/runtime/sim/checks/clock.h>

namespace tilepipe::sim {

class GlobalFences {
 public:
  // Begins a new step of the fencing thread.
  void add(Knowledge& thread);
  // Whether some fence follows the store, and the witnesses know of that fence.
  bool cover(Moment store, std::span<const Knowledge> witnesses) const;

 private:
  using Key = std::pair<u32, u32>;  // A cluster and an actor.

  // What each thread knew just before each of its fences.
  std::map<Key, std::vector<Knowledge>> fences_;
};

}  // namespace tilepipe::sim
