// Applies sorted records to their target.
#pragma once

#include <string>

#include <tilepipe/ops/scatter/detail/workspace_use.h>
#include <tilepipe/ops/scatter/device/detail/fold_kernel.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe::detail {

// All the kernels of ops/scatter, and the names of some.
const Module& scatter_module();
inline constexpr const char* kFindRunsKernel = "detail::FindRuns";
inline constexpr const char* kSettleCounterKernel = "detail::SettleCounter";
std::string fold_kernel_type(DType dtype, Combine op);

struct RecordFold {
  DType dtype = DType::kF32;
  Combine op = Combine::kAdd;
  DeterministicMode level = DeterministicMode::kRunToRun;
  FoldParams params = {};  // The caller sets the source, the target, its shape and `failed`.

  void plan(WorkspaceUse& use, i64 records);
  absl::Status run(const SortedRecords& records, const Stream& stream) const;
};

}  // namespace tilepipe::detail
