// Which of a warp's ordinary loads from shared memory are sure to be over.
//
// A barrier arrival does not wait for loads, so TMA can overwrite what one has yet to read. A proxy
// fence or a block's barrier drains the loads of its own lane, and those that any lane made before
// the warp last met.
#pragma once

#include <array>
#include <span>
#include <vector>

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/sim/checks/clock.h>

namespace tilepipe::sim {

class LoadLog {
 public:
  // `meetings` counts the warp's collectives so far.
  void load(int lane, u32 step, u32 meetings);
  // Begins a new step of the lane, if that can tell anyone something new.
  void drain(int lane, Moment& now, u32 meetings);
  // Whether the witnesses know of a drain after the load that `lane` made at this moment.
  bool is_over(int lane, Moment load, std::span<const Knowledge> witnesses) const;
  // Whether they know of a load that another lane made between the same two meetings.
  bool has_known_twin(int lane, Moment load, std::span<const Knowledge> witnesses) const;

 private:
  struct Mark {
    u32 step = 0;
    u32 meetings = 0;
  };

  u32 meetings_before(int lane, Moment load) const;

  std::array<std::vector<Mark>, kWarpThreads> loads_;  // The first after each meeting.
  std::array<std::vector<Mark>, kWarpThreads> drains_;
  u32 drained_by_ = 0;  // A drain after this many meetings covers every load so far.
};

}  // namespace tilepipe::sim
