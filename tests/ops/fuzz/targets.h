// The fuzz targets: one for each of the project's parsers. docs/fuzzing.md says how to run them.
//
//   for (const Target& target : all_targets()) target.run(target.seeds[0]);
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/module/detail/scratch.h>

namespace tilepipe::fuzz {

struct Target {
  std::string name;
  // Takes any bytes, and says whether the parser accepted them. Throws where a rule is broken.
  bool (*run)(const std::string& input);
  std::vector<std::string> seeds;  // Each is accepted.
  std::vector<std::string> words;  // Of the format, for the mutator.
};

std::vector<Target> tensor_targets();
std::vector<Target> text_targets();
Target ptx_target();

inline std::vector<Target> all_targets() {
  std::vector<Target> all = tensor_targets();
  for (Target& target : text_targets()) all.push_back(std::move(target));
  all.push_back(ptx_target());
  return all;
}

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

inline void require_ok(const absl::Status& status) {
  require(status.ok(), status.ToString().c_str());
}

template <class T> T value_of(absl::StatusOr<T> result) {
  require_ok(result.status());
  return *std::move(result);
}

// Whether there is a value. If not, the error must blame the input, and be safe to print.
template <class T> bool accepted(const absl::StatusOr<T>& result) {
  const absl::Status& status = result.status();
  require(!absl::IsInternal(status) && !absl::IsUnknown(status), "bad input is no internal error");
  require(status.ok() || !status.message().empty(), "an error has a message");
  for (const unsigned char c : status.message())
    require(c >= ' ' && c != 0x7f, "a message has no control characters");
  return status.ok();
}

// A path in this process's own folder, with no file there.
inline std::string fresh_path(const std::string& name) {
  static const detail::ScratchFolder kFolder = value_of(detail::ScratchFolder::create());
  std::filesystem::remove(kFolder.path() / name);
  return kFolder.path() / name;
}

inline std::string file_with(const std::string& name, const std::string& contents) {
  const std::string path = fresh_path(name);
  require(!(std::ofstream(path, std::ios::binary) << contents << std::flush).fail(),
          "the temporary folder can be written");
  return path;
}

}  // namespace tilepipe::fuzz
