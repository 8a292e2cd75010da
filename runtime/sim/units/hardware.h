// The units of one simulated launch and their checks, wired together. Each uses only those above
// it.
#pragma once

#include <tilepipe/runtime/sim/units/atomics.h>
#include <tilepipe/runtime/sim/units/cp_async.h>
#include <tilepipe/runtime/sim/units/mma.h>
#include <tilepipe/runtime/sim/units/tcgen05.h>
#include <tilepipe/runtime/sim/units/tma.h>

namespace tilepipe::sim {

struct Hardware {
  Hardware(const Launch& launch, const Surroundings& surroundings) : core(launch, surroundings) {}
  Hardware(const Hardware&) = delete;
  Hardware& operator=(const Hardware&) = delete;

  Core core;
  AccessChecks accesses{core};
  BarrierChecks barrier_checks{core};
  TmaChecks tma_checks{core, accesses};
  TensorChecks tensor_checks{core, accesses};
  CollectiveUnit collectives{core, accesses, barrier_checks};
  MemoryUnit memory{core, accesses, collectives};
  AtomicUnit atomics{core, accesses, memory};
  MbarrierUnit mbarriers{core, accesses, barrier_checks, memory};
  TmaUnit tma{core, accesses, barrier_checks, tma_checks, memory, mbarriers};
  CpAsyncUnit cp_async{core, memory, mbarriers};
  MmaUnit mma{core, tensor_checks, collectives, memory};
  TensorMemoryUnit tensor_memory_unit{core, accesses, tensor_checks, collectives, memory};
  Tcgen05Unit tcgen05{core, accesses, tensor_checks, memory, mbarriers, tensor_memory_unit};
};

}  // namespace tilepipe::sim
