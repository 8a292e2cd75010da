// Which kernel a product gets. Not part of the public interface.
#pragma once

#include <string>
#include <vector>

#include <tilepipe/ops/gemm/config.h>
#include <tilepipe/ops/gemm/gemm.h>

namespace tilepipe::detail {

// Every config that the ops can choose with the types and the ways of access of `given`.
std::vector<GemmConfig> gemm_candidates(const GemmConfig& given);

// The candidate that should be fastest for an output of m x n.
absl::StatusOr<GemmConfig> choose_gemm(const GemmConfig& given, i64 m, i64 n, int sms,
                                       const GemmOptions& options);

// The source of the kernel, and its type in that source.
const char* gemm_source(const GemmConfig& config);
std::string gemm_kernel_type(const GemmConfig& config);

}  // namespace tilepipe::detail
