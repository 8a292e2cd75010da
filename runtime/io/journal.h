// The file through which `tilepipe run` talks to a program's processes. It starts with the device
// that they are to use, and they add what happens as it happens, so that a crash loses nothing.
//
//   TILEPIPE_RETURN_IF_ERROR(Journal(path).begin({"ptx:sm90", options}));
//   ... run the program, with the path in the variable `Journal::kVariable` ...
//   TILEPIPE_ASSIGN_OR_RETURN(const Journal::Events events, Journal(path).events());
#pragma once

#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/device/options.h>
#include <tilepipe/runtime/diagnostics/profile.h>
#include <tilepipe/runtime/diagnostics/report_list.h>
#include <tilepipe/runtime/diagnostics/timeline.h>

namespace tilepipe {

class Journal {
 public:
  static constexpr const char* kVariable = "TILEPIPE_JOURNAL";

  struct Settings {
    std::string device;
    DeviceOptions options;  // Those of the simulator, but for `progress`.
  };

  struct Events {
    i64 launches = 0;
    ReportList reports = {};
    std::vector<Timeline> timelines = {};
    std::vector<Profile> profiles = {};
    // A sentence for each call that gave the program an error, as it would on a card.
    std::vector<std::string> failed_calls = {};
    // A sentence for each thing that a process needed and the simulator lacks.
    std::vector<std::string> unserved = {};
  };

  explicit Journal(std::string path) : path_(std::move(path)) {}

  absl::Status begin(const Settings& settings) const;
  absl::StatusOr<Settings> settings() const;
  // Any number of processes may add at once.
  absl::Status add(const Events& events) const;
  // All that was added, with each report and sentence once.
  absl::StatusOr<Events> events() const;

 private:
  std::string path_;
};

}  // namespace tilepipe
