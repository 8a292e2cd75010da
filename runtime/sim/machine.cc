#include <algorithm>

#include <tilepipe/runtime/sim/checks/stuck.h>
#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

// A foreign kernel names no roles, so these stand for them in its profile and its trace.
constexpr std::array kWarpgroupNames{"warpgroup 0", "warpgroup 1", "warpgroup 2", "warpgroup 3",
                                     "warpgroup 4", "warpgroup 5", "warpgroup 6", "warpgroup 7"};

// Unwritten shared memory reads as NaN in every float type.
constexpr u8 kUnwritten = 0xff;
constexpr u64 kStepsAfterAFinding = 1 << 18;
constexpr u64 kIdleRoundNanoseconds = 100'000'000;

}  // namespace

Machine::Machine(const Launch& launch, const Surroundings& surroundings)
    : body_(launch.make_body()),
      hardware_(launch, surroundings),
      resident_clusters_(core_.options.sms *
                         blocks_per_sm(launch.shape, launch.smem_bytes, core_.architecture) /
                         launch.shape.cluster) {
  core_.launch_registers =
      std::min(core_.launch_registers, body_->registers().value_or(core_.launch_registers));
}

Machine::~Machine() {
  // First, so that no job outlives the stacks that it writes.
  core_.workers.reset();
  for (const auto& cluster : resident_) release_fibers(*cluster);
}

// Races are found by order and not by overlap, so one cluster runs at a time. Others join it, as
// far as the SMs allow, only when it waits for them.
absl::Status Machine::run() {
  for (u64 spare_steps = kStepsAfterAFinding; spare_steps > 0 && !core_.scheduler.halted();) {
    if (core_.findings.is_conclusive()) --spare_steps;
    if (core_.scheduler.step()) {
      if (core_.options.checks && !core_.checker.tidy(resident_)) break;
      continue;
    }
    retire_finished_clusters();
    const bool polling = core_.scheduler.retry_polling();
    if ((resident_.empty() || polling) && !core_.findings.is_conclusive() && start_next_cluster())
      continue;
    core_.nanoseconds += kIdleRoundNanoseconds;
    if (polling) continue;
    if (!resident_.empty()) report_stuck(core_, resident_, blocks_done());
    break;
  }
  core_.turn.release_dependents(!holds_dependents_);
  if (core_.timeline != nullptr) {
    core_.timeline->kernel = core_.launch.name;
    core_.timeline->bank_use = core_.profiler->bank_use();
  }
  if (core_.profile != nullptr) {
    body_->add_counts(*core_.profiler);
    *core_.profile = {core_.launch.name, core_.launch.blocks, core_.shape.threads,
                      core_.profiler->roles()};
  }
  if (!host_failure_.ok()) return host_failure_;
  const auto signed_copy = [&](Report report) {
    report.kernel = core_.launch.name;
    report.seed = core_.options.seed;
    return report;
  };
  if (blocks_done() < core_.launch.blocks) core_.findings.explain_early_end();
  for (const Report& report : core_.findings.all().reports())
    core_.reports.add(signed_copy(report));
  const std::optional<Report>& best = core_.findings.best();
  return best ? signed_copy(*best).to_status() : absl::OkStatus();
}

bool Machine::start_next_cluster() {
  if (std::ssize(resident_) >= resident_clusters_) return false;
  const std::optional<u32> next = core_.waiting.start(resident_clusters_ - resident_.size());
  if (!next) return false;
  Cluster& cluster = *resident_.emplace_back(std::make_unique<Cluster>());
  cluster.index = *next;
  cluster.actors = static_cast<u32>(core_.shape.cluster * core_.shape.threads);
  cluster.previous_kernels = cluster.actors++;
  for (int rank = 0; rank < core_.shape.cluster; ++rank) {
    if (build_block(cluster, rank)) continue;
    host_failure_ =
        absl::ResourceExhaustedError("the host has no memory for the simulated threads' stacks");
    core_.scheduler.halt();
    break;
  }
  return true;
}

bool Machine::build_block(Cluster& cluster, int rank) {
  Block& block = cluster.blocks.emplace_back();
  block.cluster = &cluster;
  block.rank = rank;
  block.find_in_smem = core_.launch.find_in_smem;
  block.index = static_cast<int>(cluster.index) * core_.shape.cluster + rank;
  block.smem.assign(core_.smem_bytes, kUnwritten);
  block.decoy_storage.assign(core_.smem_bytes + 2 * kSmemStart, kDecoyByte);
  block.decoy =
      host_pointer(round_up<u64>(reinterpret_cast<u64>(block.decoy_storage.data()), kSmemStart));
  if (core_.options.checks) block.cells.resize(ceil_div(core_.smem_bytes, kCellBytes));

  block.threads = std::vector<Thread>(static_cast<size_t>(core_.shape.threads));
  block.warps.resize(static_cast<size_t>(ceil_div(core_.shape.threads, kWarpThreads)));
  block.live_warps = static_cast<int>(block.warps.size());
  cluster.live_warps += block.live_warps;
  const auto nothing = std::make_shared<const Clock>();
  for (int index = 0; index < core_.shape.threads; ++index) {
    Thread& thread = block.threads[static_cast<size_t>(index)];
    Warp& warp = block.warps[static_cast<size_t>(index / kWarpThreads)];
    if (index % kWarpgroupThreads == 0) block.warpgroups.emplace_back().actor = cluster.actors++;
    if (index % kWarpThreads == 0) {
      warp.block = &block;
      warp.group = &block.warpgroups.back();
      warp.threads = {&thread,
                      static_cast<size_t>(std::min(kWarpThreads, core_.shape.threads - index))};
      warp.index = index / kWarpThreads;
      warp.registers = core_.launch_registers;
    }
    thread.machine = this;
    if (core_.launch.foreign && core_.profiler)
      thread.role = kWarpgroupNames.at(static_cast<size_t>(index / kWarpgroupThreads));
    thread.warp = &warp;
    thread.block = &block;
    thread.place = {index, block.index, core_.launch.blocks, rank, core_.shape.threads};
    thread.knowledge = {nothing,
                        {cluster.index, static_cast<u32>(rank * core_.shape.threads + index), 1}};
    thread.fiber = core_.fibers.take();
    if (thread.fiber == nullptr) return false;
    thread.fiber->reset(thread_main, &thread);
    warp.live |= 1U << thread.lane();
    core_.scheduler.wake(thread);
  }
  return true;
}

void Machine::release_fibers(Cluster& cluster) {
  for (Block& block : cluster.blocks) {
    for (Thread& thread : block.threads) core_.fibers.give_back(std::move(thread.fiber));
  }
}

void Machine::retire_finished_clusters() {
  std::erase_if(resident_, [&](const std::unique_ptr<Cluster>& cluster) {
    if (cluster->live_warps > 0) return false;
    release_fibers(*cluster);
    blocks_ended_ += core_.shape.cluster;
    if (core_.options.progress)
      core_.options.progress(static_cast<double>(blocks_done()) / core_.launch.blocks);
    return true;
  });
}

void Machine::thread_main(void* thread) {
  Thread& self = *static_cast<Thread*>(thread);
  Machine& machine = *self.machine;
  machine.body_->run_thread(machine.seam_, machine.core_.launch.params(), self.block->decoy);
  machine.exit_thread(self);
  machine.core_.scheduler.suspend();
}

void Machine::exit_thread(Thread& thread) {
  Warp& warp = *thread.warp;
  Block& block = *thread.block;
  thread.state = Thread::State::kExited;
  warp.live &= ~(1U << thread.lane());
  if (core_.options.checks) block.exits.add(thread.knowledge);
  if (thread.site.line != 0 || block.last_exit.site.line == 0)
    block.last_exit = thread.at(thread.site);
  core_.scheduler.progress();
  if (warp.live != 0) {
    hardware_.collectives.complete_exchanges(warp);
    if (warp.gathered == warp.live && !hardware_.barrier_checks.report_divergence(warp))
      hardware_.collectives.complete_gather(warp);
    return;
  }
  if (core_.profiler) core_.profiler->close(warp);
  --block.live_warps;
  --block.cluster->live_warps;
  // A warp that has returned counts as arrived from now on, so its own arrival counts no more.
  if (thread.cluster_arrivals > block.cluster->generation) --block.cluster->arrived_warps;
  for (NamedBarrier& barrier : block.named_barriers)
    hardware_.collectives.complete_named_barrier(block, barrier);
  hardware_.collectives.complete_cluster_barrier(*block.cluster);
  if (block.live_warps == 0) exit_block(block);
}

void Machine::exit_block(Block& block) {
  holds_dependents_ |= block.waited_for_previous && !block.released_unwaited;
  hardware_.tensor_checks.report_tensor_memory_leak(block);
  hardware_.accesses.check_exit(block);
}

}  // namespace tilepipe::sim
