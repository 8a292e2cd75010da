// Runs the `tilepipe` program from a test.
#pragma once

#include <string>
#include <vector>

#include <absl/strings/match.h>

#include <tilepipe/runtime/io/tensor_file.h>

#include "tests/support/matrices.h"
#include "tests/support/paths.h"
#include "tests/support/program.h"

namespace tilepipe::testing {

using Words = std::vector<std::string>;

inline std::string path(const char* name) { return scratch_folder() / name; }

inline Outcome command(Words words) {
  words.insert(words.begin(), command_path());
  return run_program(words);
}

inline std::string succeeds(const Words& words) {
  const Outcome outcome = command(words);
  REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
  return outcome.out;
}

inline void refuses(const Words& words, const std::string& text) {
  const Outcome outcome = command(words);
  INFO("expected '", text, "' in: ", outcome.err);
  CHECK_EQ(outcome.status, 2);
  CHECK(absl::StrContains(outcome.err, text));
}

inline Words matmul(const std::string& a, const std::string& b, const Words& more = {}) {
  Words words{"matmul", "--a", a, "--b", b, "--out", path("d.safetensors")};
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

inline HostTensor result() { return must(must(TensorFile::open(path("d.safetensors"))).read("d")); }

// Succeeds, and prints `text`.
inline void says(const Words& words, const std::string& text) {
  const std::string out = succeeds(words);
  CHECK_MESSAGE(absl::StrContains(out, text), "expected '", text, "' in: ", out);
}

inline Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

// The path of a file that holds only this tensor.
inline std::string saved(const char* name, const HostTensor& tensor) {
  REQUIRE_OK(write_safetensors(path(name), {{"x", &tensor}}));
  return path(name);
}

}  // namespace tilepipe::testing
