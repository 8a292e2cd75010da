// What a `tilepipe_device` holds.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include <tilepipe/ops/capi/tilepipe.h>
#include <tilepipe/ops/formats/sparse/compress.h>
#include <tilepipe/ops/scatter/workspace.h>

struct tilepipe_device {
 public:
  tilepipe_device(tilepipe::DeviceContext opened, DLDevice tensors_place)
      : context(std::move(opened)), place(tensors_place) {}

  const tilepipe::DeviceContext context;
  const DLDevice place;  // Where its tensors must be.

  // Ordered calls keep records there, so each stream has its own. The others only log faults, and
  // share one: frameworks capture in another stream than they warm up in.
  absl::StatusOr<const tilepipe::AtomicsWorkspace*> workspace(const tilepipe::Stream& stream,
                                                              bool ordered);
  // Runs a 2:4 conversion and gives its verdict. That of a captured one is left for `check`.
  absl::Status convert(const tilepipe::Stream& stream,
                       absl::FunctionRef<absl::Status(const tilepipe::SparseErrorWord&)> work);
  absl::Status check();

  // The interface's own findings join the context's.
  void add_report(tilepipe::Report report);
  tilepipe::ReportList take_reports();

 private:
  std::mutex mutex_;
  std::map<std::optional<void*>, tilepipe::AtomicsWorkspace> workspaces_;
  std::optional<tilepipe::SparseErrorWord> captured_errors_;
  tilepipe::ReportList reports_;
};
