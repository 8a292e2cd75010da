// Runs another program from a test.
#pragma once

#include <string>
#include <sys/wait.h>
#include <vector>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/detail/process.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {

struct Outcome {
  int status = 0;  // -1 if a signal ended it.
  std::string out;
  std::string err;
};

inline Outcome run_program(const std::vector<std::string>& words) {
  const std::string out = scratch_folder() / "stdout";
  const std::string err = scratch_folder() / "stderr";
  const int status = must(detail::run_process(words, out, err));
  return {status, must(read_file(out)), must(read_file(err))};
}

}  // namespace tilepipe::testing
