#include <tilepipe/runtime/sim/checks/excuses.h>

namespace tilepipe::sim {

const char* excuse_for_race(const History::Visit& visit, const Access& earlier, bool same_bytes) {
  const Access& later = visit.access();
  const bool same_cluster = earlier.done.cluster == later.done.cluster;
  const auto is_tensor_work = [](const Access& access) {
    return access.agent == Agent::kMma || access.agent == Agent::kTmemCopy;
  };
  if (same_bytes && earlier.writes &&
      (earlier.agent == Agent::kThread || earlier.agent == Agent::kCpAsync))
    return "Both write the same bytes, so either order gives the same.";
  if (earlier.agent == Agent::kTmaStore && later.agent == Agent::kTmaStore &&
      earlier.origin == later.origin && same_cluster && earlier.thread != later.thread &&
      earlier.thread / kWarpThreads == later.thread / kWarpThreads)
    return "Lanes of one warp issue the same store. Let one lane do it.";
  if (is_tensor_work(earlier) && is_tensor_work(later) && same_cluster &&
      earlier.thread == later.thread)
    return "PTX does not promise it, but cards run one thread's MMAs and copies in order.";
  return nullptr;
}

const char* excuse_by_lockstep(const History::Visit& visit, const Access& earlier,
                               Cluster& cluster) {
  if (earlier.writes || earlier.agent != Agent::kThread || visit.access().agent != Agent::kTmaLoad)
    return nullptr;
  const Thread& loader = cluster.thread(earlier.thread);
  return loader.warp->loads.has_known_twin(loader.lane(), earlier.done, visit.witnesses())
             ? "One lane signals for its warp. That is safe only while the lanes run in step."
             : nullptr;
}

const char* excuse_by_relaxed_barrier(const SharedClock& clock, Moment earlier) {
  if (clock == nullptr || clock->at(earlier.actor) < earlier.step) return nullptr;
  return "Only a relaxed cluster barrier lies between them, which by PTX orders no memory.";
}

}  // namespace tilepipe::sim
