// The program of `tilepipe run`, as a process that has the stand-ins for NVIDIA's libraries.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace tilepipe::cli {

// The folder of the stand-ins, in the build tree or the package.
absl::StatusOr<std::string> find_stand_ins();

// Runs it with this process's streams, passes signals on to it, and returns the status that
// `waitpid` gives. `scratch` is a folder of the run's own.
absl::StatusOr<int> run_guest(const std::vector<std::string>& command, const std::string& stand_ins,
                              const std::string& scratch, const std::string& journal);

}  // namespace tilepipe::cli
