// Applies sorted records to their target. Not part of the public interface.
#pragma once

#include <string>

#include <tilepipe/ops/scatter/fold_kernel.h>
#include <tilepipe/ops/scatter/workspace_use.h>
#include <tilepipe/runtime/device/kernel.h>
#include <tilepipe/runtime/isa/options.h>

namespace tilepipe::detail {

// A kernel of ops/scatter, by its name in `detail`.
absl::StatusOr<Kernel> scatter_kernel(const DeviceContext& device, const std::string& type);

struct RecordFold {
  DType dtype = DType::kF32;
  Combine op = Combine::kAdd;
  DeterministicMode level = DeterministicMode::kRunToRun;
  FoldParams params = {};  // The caller sets the source, the target, its shape and `failed`.

  void plan(WorkspaceUse& use, i64 records);
  absl::Status run(const SortedRecords& records, const Stream& stream) const;
};

}  // namespace tilepipe::detail
