// Checks a TMA instruction against the rules of tensor maps, and against other accesses.
#pragma once

#include <tilepipe/runtime/sim/checks/access_checks.h>
#include <tilepipe/runtime/sim/core/core.h>
#include <tilepipe/runtime/sim/units/tma_copy.h>

namespace tilepipe::sim {

class TmaChecks {
 public:
  TmaChecks(Core& core, AccessChecks& accesses) : core_(core), accesses_(accesses) {}

  TensorMapSpec checked_map(const TensorCopy& copy, bool is_store, Site site);
  // A copy with no map, as a tensor of one row that is also its box.
  TensorMapSpec checked_range(const isa::detail::BulkRange& range, Site site);
  void record_shared(const TmaCopy& copy, Block& block, Moment done);
  void record_global(const TmaCopy& copy, const Cluster& cluster, Moment done, bool reduces);

 private:
  Core& core_;
  AccessChecks& accesses_;
};

}  // namespace tilepipe::sim
