// What all the units and checks of one simulated launch share: the running thread, its sleep and
// what it knows, the findings, and the trace.
#pragma once

#include <optional>
#include <string>

#include <tilepipe/runtime/device/detail/architecture.h>
#include <tilepipe/runtime/diagnostics/timeline.h>
#include <tilepipe/runtime/isa/simulator.h>
#include <tilepipe/runtime/sim/checks/findings.h>
#include <tilepipe/runtime/sim/checks/race_checker.h>
#include <tilepipe/runtime/sim/checks/stream_order.h>
#include <tilepipe/runtime/sim/core/cluster_queue.h>
#include <tilepipe/runtime/sim/core/global_memory.h>
#include <tilepipe/runtime/sim/core/launch.h>
#include <tilepipe/runtime/sim/core/profiler.h>
#include <tilepipe/runtime/sim/core/scheduler.h>
#include <tilepipe/runtime/sim/core/state.h>
#include <tilepipe/runtime/sim/core/tensor_memory_state.h>
#include <tilepipe/runtime/sim/core/worker_pool.h>

namespace tilepipe::sim {

using isa::detail::AtomicOp;
using isa::detail::BarrierUpdate;
using isa::detail::MatrixMove;
using isa::detail::MemoryOperand;
using isa::detail::MmaOperands;
using isa::detail::TensorCopy;
using isa::detail::WarpOp;

// What a launch runs on.
struct Surroundings {
  const detail::Architecture& architecture;
  const DeviceOptions& options;
  GlobalMemory& memory;
  FiberPool& fibers;
  StreamOrder::Turn& turn;
  ReportList& reports;           // Gets those of a foreign launch.
  Timeline* timeline = nullptr;  // These are filled, if given.
  Profile* profile = nullptr;
};

// Thrown when the running thread cannot go on. Its report is among the findings.
struct Fault {};

struct Core : Surroundings {
  Core(const Launch& given, const Surroundings& surroundings);

  Thread& current() { return scheduler.current(); }
  const isa::detail::ThreadPlace& place() { return current().place; }
  void name_role(const char* name) { current().role = name; }
  void allow_unwritten_loads() { current().may_load_unwritten = true; }
  void sleep(Thread& thread, Thread::State state, Site site);
  static void hold(Warp& warp, Thread::State state);
  // Leaves the running thread for good, once the scheduler is halted.
  [[noreturn]] void stop();
  void learn(Thread& thread, const SharedClock& clock);
  void learn(Thread& thread, u32 actor, u32 step);
  void note(ReportKind kind, const std::string& headline, const Culprit& who,
            const std::string& did, const std::string& advice = "");
  // For a foreign kernel, notes a warning and returns. Any other fails there.
  void warn_or_fail(ReportKind kind, const std::string& headline, const Culprit& who,
                    const std::string& did, const std::string& advice = "");
  // Notes a fault that the thread cannot go past, and throws `Fault`.
  [[noreturn]] void fail(ReportKind kind, const std::string& headline, const Culprit& who,
                         const std::string& did, const std::string& advice = "");
  [[noreturn]] void fail_at(Report::Place place, ReportKind kind, const std::string& headline,
                            const Culprit& who, const std::string& did);
  void out_of_bounds(const char* sentence, Site site);
  void misuse(const char* sentence, Site site);
  void require_feature(bool detail::Architecture::* feature, const char* name, Site site);
  void trace(const Thread& thread, Timeline::Activity activity, u64 begin, u64 end,
             absl::FunctionRef<std::string()> name, const std::string& supplier = "");
  void wait_until(Thread& thread, u64 time, absl::FunctionRef<std::string()> name,
                  const char* supplier);

  const Launch& launch;
  BlockShape shape;
  u32 smem_bytes;
  int launch_registers = shape.launch_registers();  // Of each thread.
  Scheduler scheduler;
  ClusterQueue waiting{scheduler, static_cast<u32>(launch.blocks / shape.cluster)};
  Findings findings;
  RaceChecker checker;
  ClockJoiner joiner;
  std::optional<Profiler> profiler;  // For a timeline or a profile.
  u64 nanoseconds = 0;               // The global timer, which runs only while all threads wait.
  std::optional<WorkerPool> workers;
};

}  // namespace tilepipe::sim
