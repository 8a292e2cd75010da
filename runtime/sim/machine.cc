#include <algorithm>
#include <cstdlib>
#include <numeric>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

// Unwritten shared memory reads as NaN in every float type.
constexpr u8 kUnwritten = 0xff;
constexpr u8 kDecoyByte = 0xd5;
constexpr u64 kStepsAfterAFinding = 1 << 18;
constexpr int kTracedBlocks = 4;
constexpr size_t kMaxSpans = 1 << 17;
constexpr u64 kIdleRoundNanoseconds = 100'000'000;

}  // namespace

Machine::Machine(const Launch& launch, const Surroundings& surroundings)
    : launch_(launch),
      body_(launch.make_body()),
      architecture_(surroundings.architecture),
      options_(surroundings.options),
      shape_(launch.shape),
      smem_bytes_(static_cast<u32>(launch.smem_bytes)),
      resident_clusters_(options_.sms * blocks_per_sm(shape_, launch.smem_bytes, architecture_) /
                         shape_.cluster),
      memory_(surroundings.memory),
      fibers_(surroundings.fibers),
      turn_(surroundings.turn),
      timeline_(surroundings.timeline),
      profile_(surroundings.profile),
      scheduler_(options_.seed),
      checker_(findings_, shape_),
      workers_(options_.host_threads - 1) {
  if (timeline_ != nullptr || profile_ != nullptr) profiler_.emplace();
}

Machine::~Machine() {
  workers_.reset();
  for (const auto& cluster : resident_) release_fibers(*cluster);
}

// Races are found by order and not by overlap, so one cluster runs at a time. Others join it, as
// far as the SMs allow, only when it waits for them.
absl::Status Machine::run() {
  for (u64 spare_steps = kStepsAfterAFinding; spare_steps > 0 && !scheduler_.halted();) {
    if (findings_.is_conclusive()) --spare_steps;
    if (scheduler_.step()) {
      if (options_.checks && !checker_.tidy(resident_)) break;
      continue;
    }
    retire_finished_clusters();
    const bool polling = scheduler_.retry_polling();
    if ((resident_.empty() || polling) && !findings_.is_conclusive() && start_next_cluster())
      continue;
    nanoseconds_ += kIdleRoundNanoseconds;
    if (polling) continue;
    if (!resident_.empty()) report_stuck();
    break;
  }
  turn_.release_dependents(!holds_dependents_);
  if (timeline_ != nullptr) {
    timeline_->kernel = launch_.name;
    timeline_->bank_use = profiler_->bank_use();
  }
  if (profile_ != nullptr) {
    body_->add_counts(*profiler_);
    *profile_ = {launch_.name, launch_.blocks, shape_.threads, profiler_->roles()};
  }
  if (!host_failure_.ok()) return host_failure_;
  std::optional<Report> report = findings_.best();
  if (!report) return absl::OkStatus();
  report->kernel = launch_.name;
  report->seed = options_.seed;
  return report->to_status();
}

bool Machine::start_next_cluster() {
  if (std::ssize(resident_) >= resident_clusters_) return false;
  // The card starts blocks in order, so only those that fit at once may trade places.
  const auto clusters = static_cast<u32>(launch_.blocks / shape_.cluster);
  while (clusters_queued_ < clusters &&
         std::ssize(wave_) + std::ssize(resident_) < resident_clusters_) {
    wave_.push_back(clusters_queued_++);
  }
  if (wave_.empty()) return false;
  std::swap(wave_[scheduler_.random_below(wave_.size())], wave_.back());
  Cluster& cluster = *resident_.emplace_back(std::make_unique<Cluster>());
  cluster.index = wave_.back();
  wave_.pop_back();
  cluster.actors = static_cast<u32>(shape_.cluster * shape_.threads);
  cluster.previous_kernels = cluster.actors++;
  for (int rank = 0; rank < shape_.cluster; ++rank) {
    if (build_block(cluster, rank)) continue;
    host_failure_ =
        absl::ResourceExhaustedError("the host has no memory for the simulated threads' stacks");
    scheduler_.halt();
    break;
  }
  return true;
}

bool Machine::build_block(Cluster& cluster, int rank) {
  Block& block = cluster.blocks.emplace_back();
  block.cluster = &cluster;
  block.rank = rank;
  block.index = static_cast<int>(cluster.index) * shape_.cluster + rank;
  block.smem.assign(smem_bytes_, kUnwritten);
  block.decoy_storage.assign(smem_bytes_ + 2 * kSmemStart, kDecoyByte);
  block.decoy =
      host_pointer(round_up<u64>(reinterpret_cast<u64>(block.decoy_storage.data()), kSmemStart));
  if (options_.checks) block.cells.resize(ceil_div(smem_bytes_, kCellBytes));

  block.threads = std::vector<Thread>(static_cast<size_t>(shape_.threads));
  block.warps.resize(static_cast<size_t>(ceil_div(shape_.threads, kWarpThreads)));
  block.live_warps = static_cast<int>(block.warps.size());
  cluster.live_warps += block.live_warps;
  const auto nothing = std::make_shared<const Clock>();
  for (int index = 0; index < shape_.threads; ++index) {
    Thread& thread = block.threads[static_cast<size_t>(index)];
    Warp& warp = block.warps[static_cast<size_t>(index / kWarpThreads)];
    if (index % kWarpgroupThreads == 0) block.warpgroups.emplace_back().actor = cluster.actors++;
    if (index % kWarpThreads == 0) {
      warp.block = &block;
      warp.group = &block.warpgroups.back();
      warp.threads = {&thread, static_cast<size_t>(std::min(kWarpThreads, shape_.threads - index))};
      warp.index = index / kWarpThreads;
      warp.registers = shape_.launch_registers();
    }
    thread.machine = this;
    thread.warp = &warp;
    thread.block = &block;
    thread.place = {index, block.index, launch_.blocks, rank, shape_.threads};
    thread.knowledge = {nothing,
                        {cluster.index, static_cast<u32>(rank * shape_.threads + index), 1}};
    thread.fiber = fibers_.take();
    if (thread.fiber == nullptr) return false;
    thread.fiber->reset(thread_main, &thread);
    warp.live |= 1U << thread.lane();
    scheduler_.wake(thread);
  }
  return true;
}

void Machine::release_fibers(Cluster& cluster) {
  for (Block& block : cluster.blocks) {
    for (Thread& thread : block.threads) fibers_.give_back(std::move(thread.fiber));
  }
}

void Machine::retire_finished_clusters() {
  std::erase_if(resident_, [&](const std::unique_ptr<Cluster>& cluster) {
    if (cluster->live_warps > 0) return false;
    release_fibers(*cluster);
    blocks_ended_ += shape_.cluster;
    if (options_.progress) options_.progress(static_cast<double>(blocks_ended_) / launch_.blocks);
    return true;
  });
}

void Machine::thread_main(void* thread) {
  Thread& self = *static_cast<Thread*>(thread);
  Machine& machine = *self.machine;
  machine.body_->run_thread(machine.seam_, machine.launch_.params(), self.block->decoy);
  machine.exit_thread(self);
  machine.scheduler_.suspend();
}

void Machine::exit_thread(Thread& thread) {
  Warp& warp = *thread.warp;
  Block& block = *thread.block;
  thread.state = Thread::State::kExited;
  warp.live &= ~(1U << thread.lane());
  if (options_.checks) block.exits.add(thread.knowledge);
  if (thread.site.line != 0 || block.last_exit.site.line == 0)
    block.last_exit = thread.at(thread.site);
  scheduler_.progress();
  if (warp.live != 0) {
    if (warp.gathered == warp.live && !report_divergence(warp)) complete_gather(warp);
    return;
  }
  if (profiler_) profiler_->close(warp);
  --block.live_warps;
  --block.cluster->live_warps;
  // A warp that has returned counts as arrived from now on, so its own arrival counts no more.
  if (thread.cluster_arrivals > block.cluster->generation) --block.cluster->arrived_warps;
  complete_named_barrier(block, block.named_barriers[0]);
  complete_cluster_barrier(*block.cluster);
  if (block.live_warps == 0) exit_block(block);
}

void Machine::exit_block(Block& block) {
  holds_dependents_ |= block.waited_for_previous && !block.released_unwaited;
  report_tensor_memory_leak(block);
  for (const auto& [actor, visitor] : block.visitors) {
    if (block.exits.clock().at(actor) < visitor.done.step) report_early_exit(block, visitor);
  }
  if (std::ranges::count(block.decoy_storage, kDecoyByte) != std::ssize(block.decoy_storage)) {
    findings_.add(
        {.kind = ReportKind::kUnsupported,
         .headline = "the kernel stores to a plain member of Smem, which the simulator cannot see",
         .lines = {},
         .advice = "Make it an SMemArray's Storage, and use the view."});
  }
}

void Machine::note_visitor(Block& block, const Block::Visitor& visitor) {
  if (block.live_warps == 0) return report_early_exit(block, visitor);
  block.visitors[visitor.done.actor] = visitor;
}

void Machine::report_early_exit(const Block& block, const Block::Visitor& visitor) {
  Report report{
      .kind = ReportKind::kEarlyExit,
      .headline =
          absl::StrFormat("block %d may exit while its shared memory is still needed", block.index),
      .lines = {line_of(visitor.who, absl::StrFormat("%s block %d", visitor.what, block.index))},
      .advice = visitor.who.block == block.index
                    ? "Wait for it before the block ends."
                    : "End with drain() or isa::sync_cluster(), so that the block outlives it."};
  if (block.last_exit.site.line != 0) {
    report.lines.push_back(
        line_of(block.last_exit, "returns after this line, with no wait for that"));
  }
  findings_.add(std::move(report));
}

void Machine::sleep(Thread& thread, Thread::State state, Site site) {
  thread.state = state;
  thread.site = site;
  scheduler_.suspend();
}

void Machine::learn(Thread& thread, const SharedClock& clock) {
  if (options_.checks) thread.knowledge.seen = joiner_.join(thread.knowledge.seen, clock);
}

void Machine::learn(Thread& thread, u32 actor, u32 step) {
  if (!options_.checks || thread.knowledge.seen->at(actor) >= step) return;
  auto clock = std::make_shared<Clock>(*thread.knowledge.seen);
  clock->raise(actor, step);
  thread.knowledge.seen = std::move(clock);
}

void Machine::stop() {
  scheduler_.suspend();
  __builtin_unreachable();
}

void Machine::note(ReportKind kind, const std::string& headline, const Culprit& who,
                   const std::string& did, const std::string& advice) {
  findings_.add(
      {.kind = kind, .headline = headline, .lines = {line_of(who, did)}, .advice = advice});
}

void Machine::fail(ReportKind kind, const std::string& headline, const Culprit& who,
                   const std::string& did, const std::string& advice) {
  note(kind, headline, who, did, advice);
  throw Fault();
}

void Machine::out_of_bounds(const char* sentence, Site site) {
  fail(ReportKind::kOutOfBounds, sentence, current().at(site), "uses it here");
}

void Machine::misuse(const char* sentence, Site site) {
  fail(ReportKind::kMisuse, sentence, current().at(site), "does so here");
}

void Machine::require_feature(bool detail::Architecture::* feature, const char* name, Site site) {
  if (architecture_.*feature) return;
  std::vector<std::string> others;
  for (const detail::Architecture& other : detail::kArchitectures) {
    if (other.*feature) others.emplace_back(other.target);
  }
  fail(ReportKind::kMissingInstruction, absl::StrFormat("%s has no %s", architecture_.target, name),
       current().at(site), "uses it here", "It needs " + absl::StrJoin(others, " or ") + ".");
}

void Machine::trace(const Thread& thread, Timeline::Activity activity, u64 begin, u64 end,
                    absl::FunctionRef<std::string()> name, const std::string& supplier) {
  if (timeline_ == nullptr || thread.place.block >= kTracedBlocks) return;
  const Warp& warp = *thread.warp;
  if (activity == Timeline::Activity::kWait) {
    const bool follows_its_role =
        warp.index % 4 != 0 && (&warp - 1)->threads[0].role == thread.role;
    if (follows_its_role || &thread != &warp.leader()) return;
  }
  timeline_->truncated |= timeline_->spans.size() == kMaxSpans;
  if (timeline_->truncated) return;
  timeline_->spans.push_back({thread.place.block, warp.index,
                              *thread.role == '\0' ? "block" : thread.role, activity, name(),
                              supplier, begin, end});
}

void Machine::wait_until(Thread& thread, u64 time, absl::FunctionRef<std::string()> name,
                         const char* supplier) {
  if (time <= thread.time) return;
  if (timeline_ != nullptr)
    trace(thread, Timeline::Activity::kWait, thread.time, time, name, supplier);
  thread.time = time;
}

}  // namespace tilepipe::sim
