// Runs another program, with no shell in between.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace tilepipe::detail {

// Pointers to the words, and then a null one.
std::vector<const char*> c_strings(const std::vector<std::string>& words);

// `command` starts with the program's path. Its output and its errors replace those two files,
// which may be one. `variables` are NAME=VALUE, over the environment. Returns its exit status, or
// -1 if a signal ended it.
absl::StatusOr<int> run_process(const std::vector<std::string>& command,
                                const std::string& output_path, const std::string& error_path,
                                std::vector<std::string> variables = {});

}  // namespace tilepipe::detail
