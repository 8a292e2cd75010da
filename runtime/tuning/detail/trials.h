// Runs, checks and times a tuner's candidates.
#pragma once

#include <span>
#include <vector>

#include <tilepipe/runtime/tuning/autotuner.h>

namespace tilepipe::detail {

struct Contest {
  const TuningKey& key;
  std::span<const TuningConfig> configs;
  std::span<const size_t> by_cost;  // Their indices, cheapest first.
  const TuningWork& work;
  const TuningOptions& options;
};

// The winner, with the trials. Whatever happens, the outputs end as they began.
absl::StatusOr<TuningChoice> run_trials(const Contest& contest, const Stream& stream);

}  // namespace tilepipe::detail
