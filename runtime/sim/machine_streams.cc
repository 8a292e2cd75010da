// A launch beside the other work of its device: dependent launch, and races with that work.
#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {

bool Machine::knows_previous_kernels_ended(const Knowledge& knowledge,
                                           const Cluster& cluster) const {
  return !turn_.overlaps() || knowledge.seen->at(cluster.previous_kernels) > 0;
}

// The first call in a block counts for all of it.
void Machine::launch_dependents() {
  const Thread& thread = current();
  Block& block = *thread.block;
  block.released_unwaited |= !knows_previous_kernels_ended(thread.knowledge, *block.cluster);
}

void Machine::wait_for_previous_kernels() {
  Thread& thread = current();
  Cluster& cluster = *thread.block->cluster;
  thread.block->waited_for_previous = true;
  if (knows_previous_kernels_ended(thread.knowledge, cluster)) return;
  if (cluster.after_previous_kernels == nullptr) {
    auto clock = std::make_shared<Clock>();
    clock->raise(cluster.previous_kernels, 1);
    cluster.after_previous_kernels = std::move(clock);
  }
  learn(thread, cluster.after_previous_kernels);
}

void Machine::check_other_work(u64 address, u64 bytes, Touch how, const Knowledge& knowledge,
                               const Cluster& cluster, const Culprit& who) {
  if (!findings_.wants(ReportKind::kGlobalRace)) return;
  const bool waited = knows_previous_kernels_ended(knowledge, cluster);
  if (std::optional<Report> race = turn_.touch(address, bytes, how, waited, who))
    findings_.add(*std::move(race));
}

}  // namespace tilepipe::sim
