// Runs another program from a test.
#pragma once

#include <cstdlib>
#include <string>
#include <sys/wait.h>
#include <vector>

#include <absl/strings/str_replace.h>

#include <tilepipe/runtime/io/file.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {

struct Outcome {
  int status = 0;  // -1 if a signal ended it.
  std::string out;
  std::string err;
};

inline Outcome run_program(const std::vector<std::string>& words) {
  const auto quoted = [](const std::string& word) {
    return "'" + absl::StrReplaceAll(word, {{"'", "'\\''"}}) + "' ";
  };
  const std::string out = scratch_folder() / "stdout";
  const std::string err = scratch_folder() / "stderr";
  std::string command;
  for (const std::string& word : words) command += quoted(word);
  const int status = std::system((command + ">" + quoted(out) + "2>" + quoted(err)).c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, must(read_file(out)), must(read_file(err))};
}

}  // namespace tilepipe::testing
