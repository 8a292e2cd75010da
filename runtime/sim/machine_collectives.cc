// Where threads meet: in a warp, at a named barrier, at the cluster barrier, and over registers.
#include <algorithm>
#include <bit>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

constexpr u64 kBarrierCycles = 20;

struct Shuffle {
  u32 value;
  int source_lane;
  u32 result;
};

// Each lane passes on what it knows, and goes on to its next step.
void publish(Warp& warp, ClockCollector& to) {
  warp.for_each(warp.live, [&](Thread& thread) {
    to.add(thread.knowledge);
    ++thread.knowledge.now.step;
  });
}

}  // namespace

void Machine::hold(Warp& warp, Thread::State state) {
  warp.for_each(warp.live, [&](Thread& thread) { thread.state = state; });
}

void Machine::gather(Collective collective, Site site, void* operands,
                     absl::FunctionRef<void()> action) {
  Thread& thread = current();
  Warp& warp = *thread.warp;
  if (warp.gathered == 0) {
    warp.collective = collective;
    warp.action = &action;
  } else if (const Thread& other = warp.first_of(warp.gathered);
             warp.collective != collective ||
             (collective >= Collective::kMatrixMove &&
              (other.site.line != site.line || other.instruction != thread.instruction))) {
    findings_.add({.kind = ReportKind::kDivergentCollective,
                   .headline = absl::StrFormat("the lanes of warp %d are at different collectives",
                                               warp.index),
                   .lines = {line_of(other.at(other.site),
                                     absl::StrFormat("waits here in lane %d", other.lane())),
                             line_of(thread.at(site),
                                     absl::StrFormat("comes here in lane %d", thread.lane()))},
                   .advice = "All 32 lanes must make the same call: move it out of the branch."});
    throw Fault();
  }
  thread.operands = operands;
  thread.state = Thread::State::kInCollective;
  thread.site = site;
  warp.gathered |= 1U << thread.lane();
  if (warp.gathered == warp.live && !report_divergence(warp)) complete_gather(warp);
  scheduler_.suspend();
}

void Machine::complete_gather(Warp& warp) {
  warp.gathered = 0;
  ++warp.meetings;
  if (profiler_) profiler_->close(warp);
  if (timeline_ != nullptr) {
    u64 time = 0;
    warp.for_each(warp.live, [&](Thread& thread) { time = std::max(time, thread.time); });
    warp.for_each(warp.live, [&](Thread& thread) { thread.time = time + 2; });
  }
  if (options_.checks) {
    ClockCollector met;
    publish(warp, met);
    const auto shared = std::make_shared<const Clock>(std::move(met.clock()));
    warp.for_each(warp.live, [&](Thread& thread) { thread.knowledge.seen = shared; });
  }
  (*warp.action)();
}

void Machine::sync_warp(Site site) {
  Warp& warp = *current().warp;
  gather(Collective::kSyncWarp, site, nullptr, [&] { scheduler_.wake(warp); });
}

bool Machine::elect(Site site) {
  Warp& warp = *current().warp;
  gather(Collective::kElect, site, nullptr, [&] { scheduler_.wake(warp); });
  return current().lane() == 0;
}

// The lanes that were ready with this one run until they block, and those that have come to the
// same instruction by then are taken to be converged. It orders nothing.
u32 Machine::active_lanes(Site site) {
  Thread& thread = current();
  Warp& warp = *thread.warp;
  if (warp.converging == 0) {
    scheduler_.post([this, &warp] {
      const u32 lanes = std::exchange(warp.converging, 0);
      warp.for_each(lanes, [&](Thread& lane) {
        warp.for_each(lanes, [&](const Thread& other) {
          if (other.instruction == lane.instruction)
            *static_cast<u32*>(lane.operands) |= 1U << other.lane();
        });
        scheduler_.wake(lane);
      });
    });
  }
  warp.converging |= 1U << thread.lane();
  u32 active = 0;
  thread.operands = &active;
  sleep(thread, Thread::State::kInCollective, site);
  return active;
}

u32 Machine::shuffle(u32 value, int source_lane, Site site) {
  Warp& warp = *current().warp;
  Shuffle mine{value, source_lane & (kWarpThreads - 1), 0};
  gather(Collective::kShuffle, site, &mine, [&] {
    for (Thread& thread : warp.threads) {
      auto& lane = *static_cast<Shuffle*>(thread.operands);
      lane.result =
          static_cast<Shuffle*>(warp.threads[static_cast<size_t>(lane.source_lane)].operands)
              ->value;
    }
    scheduler_.wake(warp);
  });
  return mine.result;
}

void Machine::named_barrier(int id, int threads, bool wait, Site site) {
  Thread& thread = current();
  Warp& warp = *thread.warp;
  Block& block = *thread.block;
  if (id < 0 || id >= std::ssize(block.named_barriers) || threads < 0 ||
      threads % kWarpThreads != 0) {
    fail(ReportKind::kMisuse, "a named barrier is 0 to 15, and counts a multiple of 32 threads",
         thread.at(site), absl::StrFormat("names barrier %d with %d threads", id, threads));
  }
  thread.named_barrier = id;
  gather(Collective::kBlockBarrier, site, nullptr, [&] {
    NamedBarrier& barrier = block.named_barriers[static_cast<size_t>(id)];
    if (barrier.arrived_warps++ == 0) {
      barrier.expected_threads = threads;
      barrier.first_arrival = thread.at(site);
    } else if (barrier.expected_threads != threads) {
      const auto count = [&](int n) {
        return absl::StrFormat("counts %d threads", n == 0 ? shape_.threads : n);
      };
      findings_.add(
          {.kind = ReportKind::kMisuse,
           .headline = absl::StrFormat("two warps disagree on the count of named barrier %d", id),
           .lines = {line_of(barrier.first_arrival, count(barrier.expected_threads)),
                     line_of(thread.at(site), count(threads))}});
    }
    if (options_.checks) {
      if (wait) drain_loads(warp.leader());
      check_round(thread, barrier, site);
      publish(warp, barrier.clock);
    }
    barrier.time = std::max(barrier.time, thread.time + kBarrierCycles);
    if (wait) {
      hold(warp, Thread::State::kAtNamedBarrier);
      barrier.waiters.push_back(&warp);
    } else {
      scheduler_.wake(warp);
    }
    complete_named_barrier(block, barrier);
  });
}

// As with an mbarrier's phases: a warp that is not ordered after the round before could have been
// counted in it.
void Machine::check_round(const Thread& thread, NamedBarrier& barrier, Site site) {
  const Knowledge& knowledge = thread.warp->leader().knowledge;
  barrier.arrivals.push_back({knowledge.now, thread.at(site)});
  for (const NamedBarrier::Arrival& earlier : barrier.last_round) {
    if (knowledge.knows(earlier.moment) || !findings_.wants(ReportKind::kSurplusArrival)) continue;
    findings_.add(
        {.kind = ReportKind::kSurplusArrival,
         .headline = absl::StrFormat("named barrier %d gets more threads in a round than it counts",
                                     thread.named_barrier),
         .lines = {line_of(thread.at(site), "arrives with no wait for the end of the round before"),
                   line_of(earlier.who, "arrived in that round")},
         .advice = "Count every warp that comes, or give each group of warps its own barrier."});
  }
}

void Machine::complete_named_barrier(Block& block, NamedBarrier& barrier) {
  const int expected =
      barrier.expected_threads == 0 ? block.live_warps : barrier.expected_threads / kWarpThreads;
  if (barrier.arrived_warps == 0 || barrier.arrived_warps < expected) return;
  NamedBarrier done = std::exchange(barrier, {});
  barrier.last_round = std::move(done.arrivals);
  const SharedClock clock = done.clock.share();
  for (Warp* warp : done.waiters) {
    warp->for_each(warp->live, [&](Thread& thread) {
      learn(thread, clock);
      wait_until(
          thread, done.time, [&] { return absl::StrFormat("barrier %d", thread.named_barrier); },
          "other warps");
    });
    scheduler_.wake(*warp);
  }
}

void Machine::cluster_arrive(bool relaxed, Site site) {
  Thread& thread = current();
  Warp& warp = *thread.warp;
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_arrivals != thread.cluster_waits)
    misuse("a thread arrives at the cluster barrier twice without waiting", site);
  gather(Collective::kClusterBarrier, site, nullptr, [&] {
    if (options_.checks && !relaxed) {
      drain_loads(warp.leader());
      publish(warp, cluster.arrivals);
    }
    warp.for_each(warp.live, [&](Thread& lane) {
      ++lane.cluster_arrivals;
      for (const u32 barrier : lane.fenced_inits) cluster.arrivals.clock().raise(barrier, 1);
    });
    ++cluster.arrived_warps;
    cluster.arrival_time = std::max(cluster.arrival_time, thread.time + 10 * kBarrierCycles);
    scheduler_.wake(warp);
    complete_cluster_barrier(cluster);
  });
}

void Machine::complete_cluster_barrier(Cluster& cluster) {
  if (cluster.arrived_warps == 0 || cluster.arrived_warps < cluster.live_warps) return;
  ++cluster.generation;
  cluster.arrived_warps = 0;
  cluster.generation_clock = cluster.arrivals.share();
  cluster.generation_time = cluster.arrival_time;
  for (Thread* thread : std::exchange(cluster.waiters, {})) scheduler_.wake(*thread);
}

void Machine::cluster_wait(Site site) {
  Thread& thread = current();
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_arrivals == thread.cluster_waits)
    misuse("a thread waits at the cluster barrier without arriving", site);
  if (cluster.generation < thread.cluster_arrivals) {
    cluster.waiters.push_back(&thread);
    sleep(thread, Thread::State::kAtClusterBarrier, site);
  }
  ++thread.cluster_waits;
  learn(thread, cluster.generation_clock);
  wait_until(thread, cluster.generation_time, [] { return "cluster barrier"; }, "other warps");
}

void Machine::set_max_registers(int count, bool grow, Site site) {
  Thread& thread = current();
  Warp& warp = *thread.warp;
  if (count < 24 || count > 256 || count % 8 != 0 ||
      (grow ? count < warp.registers : count > warp.registers)) {
    fail(ReportKind::kBudget,
         "setmaxnreg takes a multiple of 8 from 24 to 256, in the direction that it names",
         thread.at(site),
         absl::StrFormat("%s from %d registers to %d", grow ? "grows" : "shrinks", warp.registers,
                         count));
  }
  gather(Collective::kSetRegisters, site, nullptr, [&] {
    warp.wanted_registers = count;
    hold(warp, Thread::State::kWaitingForRegisters);
    grant_registers(*warp.block);
  });
}

// Registers move a whole warpgroup at a time, and shrinking comes first.
void Machine::grant_registers(Block& block) {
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
        scheduler_.wake(warp);
      }
    }
  }
}

}  // namespace tilepipe::sim
