#include <fstream>
#include <sys/stat.h>
#include <unistd.h>
#include <vector>

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/compiler.h>
#include <tilepipe/runtime/module/process.h>
#include <tilepipe/runtime/module/scratch.h>

namespace tilepipe::detail {
namespace {

namespace fs = std::filesystem;

// TILEPIPE_SIMULATOR_FLAGS are the sanitizers that the library was built with.
constexpr const char* kFlags =
    "-std=c++20 -O1 -fPIC -shared -fvisibility=hidden -ffp-contract=off "
    "-fstack-clash-protection -pipe " TILEPIPE_SIMULATOR_FLAGS;

std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return access(name.c_str(), X_OK) == 0 ? name : "";
  const char* search_path = std::getenv("PATH");
  for (const absl::string_view folder :
       absl::StrSplit(search_path == nullptr ? "/usr/bin" : search_path, ':', absl::SkipEmpty())) {
    if (std::string path = std::string(folder) + "/" + name; access(path.c_str(), X_OK) == 0)
      return path;
  }
  return "";
}

absl::Status put(const fs::path& path, const std::string& text) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::ofstream file(path, std::ios::binary);
  file << text << std::flush;
  return file ? absl::OkStatus() : absl::ResourceExhaustedError("cannot write " + path.string());
}

}  // namespace

absl::StatusOr<std::string> host_compiler_path() {
  if (const char* chosen = std::getenv("TILEPIPE_CXX"); chosen != nullptr && *chosen != '\0') {
    if (std::string path = find_program(chosen); !path.empty()) return path;
    return absl::NotFoundError(
        absl::StrFormat("TILEPIPE_CXX is '%s', which is no program", chosen));
  }
  for (const char* name : {TILEPIPE_BUILD_COMPILER, "c++", "g++", "clang++"}) {
    if (std::string path = find_program(name); !path.empty()) return path;
  }
  return absl::NotFoundError(
      "the simulator needs a C++20 compiler; install g++ or set TILEPIPE_CXX");
}

absl::StatusOr<std::string> host_compiler_identity() {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string path, host_compiler_path());
  struct stat status{};
  stat(path.c_str(), &status);
  return absl::StrFormat("%s %d %d %s", path, status.st_size, status.st_mtime, kFlags);
}

absl::StatusOr<std::string> compile_for_simulator(const TranslationUnit& unit) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string compiler, host_compiler_path());
  TILEPIPE_ASSIGN_OR_RETURN(const ScratchFolder scratch, ScratchFolder::create());
  const fs::path include = scratch.path() / "include";
  for (const EmbeddedHeader& header : embedded_headers())
    TILEPIPE_RETURN_IF_ERROR(put(include / header.name, header.text));
  for (const auto& [name, text] : unit.headers) TILEPIPE_RETURN_IF_ERROR(put(include / name, text));
  TILEPIPE_RETURN_IF_ERROR(put(scratch.path() / "module.cc", unit.text));

  const fs::path library = scratch.path() / "module.so";
  const fs::path log = scratch.path() / "log";
  std::vector<std::string> command = absl::StrSplit(kFlags, ' ', absl::SkipEmpty());
  command.insert(command.begin(), compiler);
  command.insert(command.end(), {"-I", include, "-ffile-prefix-map=" + include.string() + "/=",
                                 "-o", library, scratch.path() / "module.cc"});
  TILEPIPE_ASSIGN_OR_RETURN(const int status, run_process(std::move(command), log, log));
  if (status == 0) {
    if (absl::StatusOr<std::string> bytes = read_file(library); bytes.ok()) return bytes;
  }
  const std::string message =
      absl::StrReplaceAll(read_file(log).value_or(""), {{include.string() + "/", ""}});
  return absl::InvalidArgumentError(message.empty() ? compiler + " failed, and gave no message"
                                                    : message);
}

}  // namespace tilepipe::detail
