// The device that a command runs on, with its progress display, trace and report files.
#pragma once

#include <chrono>
#include <functional>
#include <string>

#include <absl/functional/function_ref.h>

#include <tilepipe/runtime/device/context.h>
#include <tilepipe/runtime/tuning/table.h>

#include "commands.h"

namespace tilepipe::cli {

// Shows on standard error how far a step is, once it has taken a second.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  // Returns what to tell the share that is done.
  std::function<void(double)> begin(std::string step);
  void show(double share);
  void clear();

 private:
  std::string step_;
  std::chrono::steady_clock::time_point next_ = std::chrono::steady_clock::time_point::max();
  bool on_screen_ = false;
};

struct Workbench {
  DeviceContext device;
  Progress& progress;
};

// "NVIDIA H100 80GB HBM3 (sm_90a, 132 SMs)"
std::string describe(const DeviceInfo& info);

absl::StatusOr<DeviceContext> open_device(const DeviceFlags& flags,
                                          std::function<void(double)> progress);

// Makes the file the ops' tuning table. An empty path leaves the default one.
absl::Status use_table(const std::string& path, bool must_exist);

// Reads the table's file without ever setting it aside.
absl::StatusOr<TuningEntries> entries_as_found(const TuningTable& table);

// If `status` holds a report, writes that to --report-json. Returns it with the command's flags in
// place of the library's options.
absl::Status deliver_report(const DeviceFlags& flags, const absl::Status& status);

// Sets the mode and the table, opens the device, says which it is, runs `work`, and writes the
// trace, the profile or the report. `prepare_outputs` comes before it.
absl::Status on_device(const DeviceFlags& flags,
                       absl::FunctionRef<absl::Status(const Workbench&)> work);

}  // namespace tilepipe::cli
