// What a test needs from the source and build trees. The card bundle runs without them, and names
// its own copies in the environment.
#pragma once

#include <cstdlib>
#include <string>

namespace tilepipe::testing {

// `path` is from the repository's root.
inline std::string source_file(const std::string& path) {
  const char* root = std::getenv("TILEPIPE_TEST_SOURCES");
  return std::string(root != nullptr ? root : TILEPIPE_SOURCE_DIR) + "/" + path;
}

#ifdef TILEPIPE_COMMAND
inline std::string command_path() {
  const char* chosen = std::getenv("TILEPIPE_TEST_COMMAND");
  return chosen != nullptr ? chosen : TILEPIPE_COMMAND;
}
#endif

}  // namespace tilepipe::testing
