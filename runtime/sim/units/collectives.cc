#include <algorithm>
#include <bit>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/arithmetic/warp_ops.h>
#include <tilepipe/runtime/sim/units/collectives.h>

namespace tilepipe::sim {
namespace {

constexpr u64 kBarrierCycles = 20;

struct Shuffle {
  u32 value;
  int source_lane;
  u32 result;
};

struct WarpOperand {
  WarpOp op;
  u32 word;  // Given, and then the result.
};

// Each lane passes on what it knows, and goes on to its next step.
void publish(Warp& warp, ClockCollector& to, u32 lanes = kAllLanes) {
  warp.for_each(warp.live & lanes, [&](Thread& thread) {
    to.add(thread.knowledge);
    ++thread.knowledge.now.step;
  });
}

}  // namespace

void CollectiveUnit::gather(Collective collective, Site site, void* operands,
                            absl::FunctionRef<void()> action) {
  Thread& thread = core_.current();
  Warp& warp = *thread.warp;
  if (warp.gathered == 0) {
    warp.collective = collective;
    warp.action = &action;
  } else if (const Thread& other = warp.first_of(warp.gathered);
             warp.collective != collective ||
             (collective >= Collective::kMatrixMove &&
              (other.site.line != site.line || other.instruction != thread.instruction))) {
    barrier_checks_.report_different_collectives(other, thread, site);
  }
  thread.operands = operands;
  thread.state = Thread::State::kInCollective;
  thread.site = site;
  warp.gathered |= 1U << thread.lane();
  if (warp.gathered == warp.live && !barrier_checks_.report_divergence(warp)) complete_gather(warp);
  core_.scheduler.suspend();
}

void CollectiveUnit::meet(Warp& warp, u32 lanes) {
  if (lanes == warp.live) {
    ++warp.meetings;
    if (core_.profiler) core_.profiler->close(warp);
  }
  if (core_.timeline != nullptr) {
    u64 time = 0;
    warp.for_each(lanes, [&](Thread& thread) { time = std::max(time, thread.time); });
    warp.for_each(lanes, [&](Thread& thread) { thread.time = time + 2; });
  }
  if (core_.options.checks) {
    ClockCollector met;
    publish(warp, met, lanes);
    const auto shared = std::make_shared<const Clock>(std::move(met.clock()));
    warp.for_each(lanes, [&](Thread& thread) { thread.knowledge.seen = shared; });
  }
}

void CollectiveUnit::complete_gather(Warp& warp) {
  warp.gathered = 0;
  meet(warp, warp.live);
  (*warp.action)();
}

const Exchange& CollectiveUnit::exchange(u32 members, int operation, u64 value, Site site) {
  Thread& thread = core_.current();
  Warp& warp = *thread.warp;
  if ((members >> thread.lane() & 1) == 0) {
    core_.fail(ReportKind::kDivergentCollective,
               "a lane is not among the members of its collective", thread.at(site),
               absl::StrFormat("gives the mask %#x in lane %d", members, thread.lane()));
  }
  const auto open = std::ranges::find_if(warp.exchanges, [&](const auto& each) {
    return each->members == members && each->operation == operation;
  });
  const std::shared_ptr<Exchange>& joined =
      open != warp.exchanges.end()
          ? *open
          : warp.exchanges.emplace_back(std::make_shared<Exchange>(Exchange{members, operation}));
  joined->lanes |= 1U << thread.lane();
  joined->values[thread.lane()] = value;
  thread.exchange = joined;
  thread.state = Thread::State::kInCollective;
  thread.site = site;
  complete_exchanges(warp);
  core_.scheduler.suspend();
  return *thread.exchange;
}

void CollectiveUnit::complete_exchanges(Warp& warp) {
  std::erase_if(warp.exchanges, [&](const std::shared_ptr<Exchange>& each) {
    if (each->lanes != (each->members & warp.live)) return false;
    meet(warp, each->lanes);
    warp.for_each(each->lanes, [&](Thread& lane) { core_.scheduler.wake(lane); });
    return true;
  });
}

std::pair<int, int> CollectiveUnit::vote_at_barrier(int id, int threads, bool vote, Site site) {
  const Thread& thread = core_.current();
  thread.warp->votes |= (vote ? 1U : 0U) << thread.lane();
  named_barrier(id, threads, true, site);
  return thread.warp->tally;
}

void CollectiveUnit::sync_warp(Site site) {
  Warp& warp = *core_.current().warp;
  gather(Collective::kSyncWarp, site, nullptr, [&] { core_.scheduler.wake(warp); });
}

bool CollectiveUnit::elect(Site site) {
  Warp& warp = *core_.current().warp;
  gather(Collective::kElect, site, nullptr, [&] { core_.scheduler.wake(warp); });
  return core_.current().lane() == 0;
}

// The lanes that were ready with this one run until they block, and those that have come to the
// same instruction by then are taken to be converged. It orders nothing.
u32 CollectiveUnit::active_lanes(Site site) {
  Thread& thread = core_.current();
  Warp& warp = *thread.warp;
  if (warp.converging == 0) {
    core_.scheduler.post([this, &warp] {
      const u32 lanes = std::exchange(warp.converging, 0);
      warp.for_each(lanes, [&](Thread& lane) {
        warp.for_each(lanes, [&](const Thread& other) {
          if (other.instruction == lane.instruction)
            *static_cast<u32*>(lane.operands) |= 1U << other.lane();
        });
        core_.scheduler.wake(lane);
      });
    });
  }
  warp.converging |= 1U << thread.lane();
  u32 active = 0;
  thread.operands = &active;
  core_.sleep(thread, Thread::State::kInCollective, site);
  return active;
}

u32 CollectiveUnit::shuffle(u32 value, int source_lane, Site site) {
  Warp& warp = *core_.current().warp;
  Shuffle mine{value, source_lane & (kWarpThreads - 1), 0};
  gather(Collective::kShuffle, site, &mine, [&] {
    for (Thread& thread : warp.threads) {
      auto& lane = *static_cast<Shuffle*>(thread.operands);
      lane.result =
          static_cast<Shuffle*>(warp.threads[static_cast<size_t>(lane.source_lane)].operands)
              ->value;
    }
    core_.scheduler.wake(warp);
  });
  return mine.result;
}

u32 CollectiveUnit::across_warp(WarpOp op, u32 value, Site site) {
  Thread& thread = core_.current();
  Warp& warp = *thread.warp;
  const auto operand_of = [](const Thread& lane) -> WarpOperand& {
    return *static_cast<WarpOperand*>(lane.operands);
  };
  const Collective collective =
      op == WarpOp::kTranspose ? Collective::kTranspose : Collective::kVoteOrReduce;
  if (warp.gathered != 0 && warp.collective == collective) {
    const Thread& other = warp.first_of(warp.gathered);
    if (operand_of(other).op != op)
      barrier_checks_.report_different_collectives(other, thread, site);
  }
  WarpOperand mine{op, value};
  gather(collective, site, &mine, [&] {
    LaneWords words{};
    for (size_t i = 0; i < words.size(); ++i) words[i] = operand_of(warp.threads[i]).word;
    words = results_of(op, words);
    for (size_t i = 0; i < words.size(); ++i) operand_of(warp.threads[i]).word = words[i];
    core_.scheduler.wake(warp);
  });
  return mine.word;
}

void CollectiveUnit::named_barrier(int id, int threads, bool wait, Site site) {
  Thread& thread = core_.current();
  Warp& warp = *thread.warp;
  Block& block = *thread.block;
  if (id < 0 || id >= std::ssize(block.named_barriers) || threads < 0 ||
      threads % kWarpThreads != 0) {
    core_.fail(ReportKind::kMisuse,
               "a named barrier is 0 to 15, and counts a multiple of 32 threads", thread.at(site),
               absl::StrFormat("names barrier %d with %d threads", id, threads));
  }
  thread.named_barrier = id;
  gather(Collective::kBlockBarrier, site, nullptr, [&] {
    NamedBarrier& barrier = block.named_barriers[static_cast<size_t>(id)];
    if (barrier.arrived_warps++ == 0) {
      barrier.expected_threads = threads;
      barrier.first_arrival = thread.at(site);
    } else if (barrier.expected_threads != threads) {
      barrier_checks_.report_other_count(barrier, id, threads, thread.at(site));
    }
    if (core_.options.checks) {
      if (wait) AccessChecks::drain_loads(warp.leader());
      barrier_checks_.check_round(thread, barrier, site);
      publish(warp, barrier.clock);
    }
    barrier.tally.first += std::popcount(std::exchange(warp.votes, 0));
    barrier.tally.second += std::popcount(warp.live);
    barrier.time = std::max(barrier.time, thread.time + kBarrierCycles);
    if (wait) {
      Core::hold(warp, Thread::State::kAtNamedBarrier);
      barrier.waiters.push_back(&warp);
    } else {
      core_.scheduler.wake(warp);
    }
    complete_named_barrier(block, barrier);
  });
}

void CollectiveUnit::complete_named_barrier(Block& block, NamedBarrier& barrier) {
  const int expected =
      barrier.expected_threads == 0 ? block.live_warps : barrier.expected_threads / kWarpThreads;
  if (barrier.arrived_warps == 0 || barrier.arrived_warps < expected) return;
  NamedBarrier done = std::exchange(barrier, {});
  barrier.last_round = std::move(done.arrivals);
  const SharedClock clock = done.clock.share();
  for (Warp* warp : done.waiters) {
    warp->tally = done.tally;
    warp->for_each(warp->live, [&](Thread& thread) {
      core_.learn(thread, clock);
      core_.wait_until(
          thread, done.time, [&] { return absl::StrFormat("barrier %d", thread.named_barrier); },
          "other warps");
    });
    core_.scheduler.wake(*warp);
  }
}

void CollectiveUnit::cluster_arrive(bool relaxed, Site site) {
  Thread& thread = core_.current();
  Warp& warp = *thread.warp;
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_arrivals != thread.cluster_waits)
    core_.misuse("a thread arrives at the cluster barrier twice without waiting", site);
  gather(Collective::kClusterBarrier, site, nullptr, [&] {
    if (core_.options.checks && !relaxed) {
      AccessChecks::drain_loads(warp.leader());
      publish(warp, cluster.arrivals);
    }
    if (core_.options.checks && core_.launch.foreign) publish(warp, cluster.relaxed_arrivals);
    warp.for_each(warp.live, [&](Thread& lane) {
      ++lane.cluster_arrivals;
      if (lane.fences != nullptr && relaxed) {
        if (const SharedClock& fenced = lane.fences->released[static_cast<size_t>(Scope::kCluster)])
          cluster.arrivals.clock().join(fenced->imported(cluster.index));
      }
      for (const u32 barrier : lane.fenced_inits) cluster.arrivals.clock().raise(barrier, 1);
    });
    ++cluster.arrived_warps;
    cluster.arrival_time = std::max(cluster.arrival_time, thread.time + 10 * kBarrierCycles);
    core_.scheduler.wake(warp);
    complete_cluster_barrier(cluster);
  });
}

void CollectiveUnit::complete_cluster_barrier(Cluster& cluster) {
  if (cluster.arrived_warps == 0 || cluster.arrived_warps < cluster.live_warps) return;
  ++cluster.generation;
  cluster.arrived_warps = 0;
  cluster.generation_clock = cluster.arrivals.share();
  cluster.generation_time = cluster.arrival_time;
  if (core_.launch.foreign) cluster.relaxed_clocks.push_back(cluster.relaxed_arrivals.share());
  if (cluster.relaxed_clocks.size() > 2) cluster.relaxed_clocks.pop_front();
  for (Thread* thread : std::exchange(cluster.waiters, {})) core_.scheduler.wake(*thread);
}

void CollectiveUnit::cluster_wait(Site site) {
  Thread& thread = core_.current();
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_arrivals == thread.cluster_waits)
    core_.misuse("a thread waits at the cluster barrier without arriving", site);
  if (cluster.generation < thread.cluster_arrivals) {
    cluster.waiters.push_back(&thread);
    core_.sleep(thread, Thread::State::kAtClusterBarrier, site);
  }
  ++thread.cluster_waits;
  core_.learn(thread, cluster.generation_clock);
  core_.wait_until(
      thread, cluster.generation_time, [] { return "cluster barrier"; }, "other warps");
}

void CollectiveUnit::set_max_registers(int count, bool grow, Site site) {
  Thread& thread = core_.current();
  Warp& warp = *thread.warp;
  if (count < 24 || count > 256 || count % 8 != 0 ||
      (grow ? count < warp.registers : count > warp.registers)) {
    core_.fail(ReportKind::kBudget,
               "setmaxnreg takes a multiple of 8 from 24 to 256, in the direction that it names",
               thread.at(site),
               absl::StrFormat("%s from %d registers to %d", grow ? "grows" : "shrinks",
                               warp.registers, count));
  }
  gather(Collective::kSetRegisters, site, nullptr, [&] {
    warp.wanted_registers = count;
    Core::hold(warp, Thread::State::kWaitingForRegisters);
    grant_registers(*warp.block);
  });
}

// Registers move a whole warpgroup at a time, and shrinking comes first.
void CollectiveUnit::grant_registers(Block& block) {
  for (bool granted = true; std::exchange(granted, false);) {
    for (size_t first = 0; first + 4 <= block.warps.size(); first += 4) {
      const std::span<Warp> warps(&block.warps[first], 4);
      const int wanted = warps[0].wanted_registers;
      const int more = wanted - warps[0].registers;
      if (wanted == 0 || more > block.spare_registers ||
          std::ranges::count(warps, wanted, &Warp::wanted_registers) != 4)
        continue;
      block.spare_registers -= more;
      granted = true;
      for (Warp& warp : warps) {
        warp.registers = std::exchange(warp.wanted_registers, 0);
        core_.scheduler.wake(warp);
      }
    }
  }
}

// The first call in a block counts for all of it.
void CollectiveUnit::launch_dependents() {
  const Thread& thread = core_.current();
  Block& block = *thread.block;
  block.released_unwaited |=
      !accesses_.knows_previous_kernels_ended(thread.knowledge, *block.cluster);
}

void CollectiveUnit::wait_for_previous_kernels() {
  Thread& thread = core_.current();
  Cluster& cluster = *thread.block->cluster;
  thread.block->waited_for_previous = true;
  if (accesses_.knows_previous_kernels_ended(thread.knowledge, cluster)) return;
  if (cluster.after_previous_kernels == nullptr) {
    auto clock = std::make_shared<Clock>();
    clock->raise(cluster.previous_kernels, 1);
    cluster.after_previous_kernels = std::move(clock);
  }
  core_.learn(thread, cluster.after_previous_kernels);
}

}  // namespace tilepipe::sim
