// Which kernel a 2:4 product gets. Not part of the public interface.
#pragma once

#include <vector>

#include <tilepipe/ops/gemm/choice.h>
#include <tilepipe/ops/sparse/gemm_config.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe::detail {

// `problem.given.schedule` says which operand is sparse.
std::vector<GemmConfig> sparse_candidates(const GemmProblem& problem, MetadataWay way);

// Those that the options allow, the cheapest first. There is at least one.
absl::StatusOr<std::vector<RankedPlan>> rank_sparse(const GemmProblem& problem, MetadataWay way);
absl::StatusOr<GemmConfig> choose_sparse(const GemmProblem& problem, MetadataWay way);

KernelSpec sparse_kernel(const GemmConfig& config, MetadataWay way,
                         const std::optional<CustomStep>& custom = {});

}  // namespace tilepipe::detail
