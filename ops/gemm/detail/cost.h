// The time of a plan, to rank plans with no tuning run. One model prices every kernel.
// docs/performance.md gives its error on an H100.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail {

// What is fitted to measured kernels. tests/ops/gemm/cost_test.cc has those, repeats the fit, and
// prints these values. Times are in cycles of an SM.
struct CostConstants {
  double loaded_mhz = 1440;  // The clock that power allows with busy tensor cores.
  double memory_gb_per_s = 3190;
  double l2_bytes = 37.8;    // In a cycle, for each SM.
  double l2_overlap = 21.7;  // How well arithmetic hides L2's time: the exponent of a norm.
  double memory_overlap = 2.43;
  double launch = 6300;
  double early_loads = 3210;  // Saved with constant weights.
  double second_block = 756;  // Saved where the next launch can start beside this one.
  double between_tiles = 564;
  double store = 0.0637;       // For each element of a tile that nothing hides.
  double promotion = 0.117;    // For each column of an MMA, that the tensor cores wait.
  double sparse_line = 0.838;  // For 128 bytes of shared memory.
  double unpacking = 30.2;     // For each MMA of packed weights.
  double cluster_sum = 9.81;   // For each token and further slice of K.
};

GemmEstimate estimate_with(const CostConstants& constants, const GemmProblem& problem,
                           const GemmPlan& plan);
GemmEstimate hopper_estimate(const GemmProblem& problem, const GemmPlan& plan);
// With the published rates of a B200 or an RTX 5090. Nothing in it was fitted to either.
GemmEstimate blackwell_estimate(const GemmProblem& problem, const GemmPlan& plan);

}  // namespace tilepipe::detail
