// Checks mbarriers, named barriers and collectives.
//
// One rule holds for all: whoever adds to a phase, or waits for one, must be ordered after the end
// of the phase before. Otherwise the schedule decides which phase they get.
#pragma once

#include <tilepipe/runtime/sim/core/core.h>

namespace tilepipe::sim {

class BarrierChecks {
 public:
  explicit BarrierChecks(Core& core) : core_(core) {}

  void report_second_init(const Barrier& barrier, const Culprit& who);
  void check_idle(const Barrier& barrier, const Thread& thread, Site site);
  // Throws unless the barrier exists, and the thread is sure to see its initialisation.
  void check_visible(Thread& thread, const Barrier* barrier, const Block& block, Site site);
  void check_arrival(Barrier& barrier, const BarrierUpdate& update, const Knowledge& knowledge,
                     const Culprit& who);
  void check_delivery(const Barrier& barrier, const Knowledge& issuer);
  void check_reload(Barrier& barrier, u32 offset, Site site);
  // Remembers who should signal a barrier of this block, for the report of a deadlock.
  void owe_arrival(u32 lease, u32 address, Site site);
  static void settle_debt(Barrier& barrier, const Culprit& arriver);
  void check_passes(Barrier& barrier);
  // An arrival of cp.async must come after the start of its phase, and before what else ends it.
  void note_hold(Thread& thread, Barrier& barrier, Site site);
  void check_holds(Barrier& barrier);
  void note_pass(Thread& thread, Barrier& barrier, u32 parity, Site site);
  // The barrier has gone past the phase that the thread waits for.
  void report_overtaken(Thread& thread, const Barrier& barrier, u32 known, u32 awaited, Site site);
  void check_round(const Thread& thread, NamedBarrier& barrier, Site site);
  void report_other_count(const NamedBarrier& barrier, int id, int threads, const Culprit& who);
  bool report_divergence(const Warp& warp);
  void report_different_collectives(const Thread& other, const Thread& thread, Site site);

 private:
  void report_loose_hold(const Barrier& barrier, const Culprit& who);
  void report_skipped_phase(const Barrier& barrier, const Barrier::Pass& wait);

  Core& core_;
};

}  // namespace tilepipe::sim
