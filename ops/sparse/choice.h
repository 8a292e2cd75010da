// Which kernel a 2:4 product gets. Not part of the public interface.
#pragma once

#include <vector>

#include <tilepipe/ops/gemm/problem.h>
#include <tilepipe/ops/sparse/gemm_config.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe::detail {

// `problem.given.schedule` says which operand is sparse.
std::vector<GemmConfig> sparse_candidates(const GemmProblem& problem, MetadataWay way);

// The candidate with the lowest estimate among those that the options allow.
absl::StatusOr<GemmConfig> choose_sparse(const GemmProblem& problem, MetadataWay way);

KernelSpec sparse_kernel(const GemmConfig& config, MetadataWay way,
                         const std::optional<CustomStep>& custom = {});

}  // namespace tilepipe::detail
