// Questions about a product before it runs: which kernel it gets and why, how much workspace it can
// use, and which kernels to build ahead of time. And its tuning.
//
//   TILEPIPE_ASSIGN_OR_RETURN(GemmChoice choice, explain_gemm({a, b, d}, device));
//   std::puts(to_string(choice).c_str());
#pragma once

#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/runtime/module/precompile.h>
#include <tilepipe/runtime/tuning/autotuner.h>

namespace tilepipe {

// The tensors of a call to `gemm`, or with groups to `grouped_gemm`.
struct GemmArguments {
  GemmOperand a;
  GemmOperand b;
  GemmOperand d;
  std::optional<Groups> groups = {};
};

// A product of packed tensors that are not there yet.
struct GemmShape {
  i64 m = 0;  // For each expert, if there are any.
  i64 n = 0;
  i64 k = 0;
  i64 experts = 0;  // With contiguous rows.
  DType input = DType::kBf16;
  DType output = DType::kBf16;
  bool block_scaled = false;
  std::optional<Format> format = {};    // Of B, in place of `input` and `block_scaled`.
  std::optional<Format> a_format = {};  // By default, what `choose_formats` gives a bf16 A.
  std::string prepared_for = {};        // An architecture: B is as `upload_weights` has it there.
};

// Views with the strides that the library's own tensors have, and no memory behind them: they are
// for the functions here that launch nothing.
absl::StatusOr<GemmArguments> placeholders_for(const GemmShape& shape);

struct GemmCandidate {
  GemmTiling tiling;
  i64 blocks = 0;
  i64 waves = 0;
  double estimated_us = 0;  // By a model of an H100, a B200 or an RTX 5090. It is no measurement.
  std::string limit;        // "tensor cores", "L2", "memory", "unpacking" or "copying threads"
  size_t workspace_bytes = 0;
  bool timed = false;  // By `tune_gemm`.
};

struct GemmChoice {
  // The lowest estimate first. A kernel is listed with each mix of its run-time settings.
  std::vector<GemmCandidate> candidates;
  size_t chosen = 0;
  std::string reason;  // What chose, and what narrowed the choice.
  std::string kernel;  // Its type.
};

// The choice, the reason and a table of the candidates.
std::string to_string(const GemmChoice& choice);

absl::StatusOr<GemmChoice> explain_gemm(const GemmArguments& arguments, const DeviceContext& device,
                                        const GemmOptions& options = {});

// What the product would use of any workspace: at most `kMaxWorkspaceBytes`. With
// less it still runs, by another kernel.
absl::StatusOr<size_t> gemm_workspace_bytes(const GemmArguments& arguments,
                                            const DeviceContext& device,
                                            const GemmOptions& options = {});

// For `precompile`: the kernel that a Hopper card of `sms` SMs gets with no tuning table, or with
// `all_candidates` every one that tuning could choose.
absl::StatusOr<std::vector<KernelSpec>> gemm_kernels(const GemmArguments& arguments, int sms,
                                                     const GemmOptions& options = {},
                                                     bool all_candidates = false);
// The same for any `arch` that `precompile` takes.
absl::StatusOr<std::vector<KernelSpec>> gemm_kernels(const GemmArguments& arguments,
                                                     const std::string& arch, int sms,
                                                     const GemmOptions& options = {},
                                                     bool all_candidates = false);

// For `TuningOptions::flush_bytes`. A model's weights never stay in L2, which matters for few rows.
size_t tuning_flush_bytes(i64 rows, const DeviceContext& device);

// Times the best candidates and stores the winner in the default tuning table, where later calls
// with the same sizes, types and options find it. D is left as it was.
absl::StatusOr<GemmChoice> tune_gemm(const GemmArguments& arguments, const Stream& stream,
                                     const GemmOptions& options = {},
                                     const TuningOptions& tuning = {});

}  // namespace tilepipe
