#include <algorithm>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>
#include <vector>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/detail/compiler.h>
#include <tilepipe/runtime/module/detail/process.h>
#include <tilepipe/runtime/module/detail/scratch.h>

namespace tilepipe::detail {
namespace {

namespace fs = std::filesystem;

// TILEPIPE_SIMULATOR_FLAGS are the sanitizers that the library was built with.
constexpr const char* kFlags =
    "-std=c++20 -fPIC -shared -fvisibility=hidden -fstack-clash-protection "
    "-pipe " TILEPIPE_SIMULATOR_FLAGS;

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

std::vector<std::string> words_of(const std::string& flags) {
  return absl::StrSplit(flags, ' ', absl::SkipEmpty());
}

// The user's flags come first, so that they cannot undo another option.
std::vector<std::string> flags_for(const ModuleOptions& options) {
  const std::string mode = options.mode == BuildMode::kDebug
                               ? "-O0 -g -D_DEBUG"
                               : absl::StrFormat("-O%d -DNDEBUG", *options.optimization_level);
  return words_of(absl::StrFormat("%s %s -ffp-contract=%s %s", *options.cpu_compiler_flags, mode,
                                  *options.fuse_fp ? "fast" : "off", kFlags));
}

// What "native" means on this machine.
std::string processor_features() {
  std::string features = absl::StrFormat("%x %x", getauxval(AT_HWCAP), getauxval(AT_HWCAP2));
#ifdef __x86_64__
  for (const auto& [leaf, part] : {std::pair{1U, 0U}, {7U, 0U}, {7U, 1U}, {0x80000001U, 0U}}) {
    u32 a = 0;
    u32 b = 0;
    u32 c = 0;
    u32 d = 0;
    __get_cpuid_count(leaf, part, &a, &b, &c, &d);
    // Leaf 1's second word says which core asked.
    absl::StrAppendFormat(&features, " %x %x %x %x", a, leaf == 1 ? 0 : b, c, d);
  }
#endif
  return features;
}

}  // namespace

std::string host_target(const ModuleOptions& options) {
  static const std::string kProcessor = processor_features();
  const bool native = absl::StrContains(*options.cpu_compiler_flags, "native");
  return absl::StrFormat("%s %s %s", TILEPIPE_PROCESSOR, absl::StrJoin(flags_for(options), " "),
                         native ? kProcessor : "");
}

bool reads_other_files(const ModuleOptions& options) {
  return std::ranges::any_of(words_of(*options.cpu_compiler_flags), [](const std::string& flag) {
    return !flag.starts_with('-') || flag.starts_with("-I") || flag.starts_with("-i") ||
           flag.starts_with("--include") || absl::StrContains(flag, '/');
  });
}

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
  return absl::StrFormat("%s %d %d", path, status.st_size, status.st_mtime);
}

absl::StatusOr<CacheEntry> compile_for_simulator(const TranslationUnit& unit,
                                                 const ModuleOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string compiler, host_compiler_path());
  TILEPIPE_ASSIGN_OR_RETURN(const ScratchFolder scratch, ScratchFolder::create());
  for (const auto& [name, text] : unit.headers)
    TILEPIPE_RETURN_IF_ERROR(scratch.put("include/" + name, text));
  TILEPIPE_RETURN_IF_ERROR(scratch.put("module.cc", unit.text));

  const std::string include = scratch.path() / "include" / "";
  const fs::path library = scratch.path() / "module.so";
  const fs::path log = scratch.path() / "log";
  std::vector<std::string> command = flags_for(options);
  command.insert(command.begin(), compiler);
  command.insert(command.end(), {"-I", include, "-ffile-prefix-map=" + include + "=", "-o", library,
                                 scratch.path() / "module.cc"});
  // A compiler that is killed leaves its own temporary files.
  TILEPIPE_ASSIGN_OR_RETURN(const int status,
                            run_process(command, log, log, {"TMPDIR=" + scratch.path().string()}));
  std::string message = absl::StrReplaceAll(read_file(log).value_or(""),
                                            {{include, ""}, {(scratch.path() / "").string(), ""}});
  if (absl::StatusOr<std::string> bytes = read_file(library); status == 0 && bytes.ok())
    return CacheEntry{*std::move(bytes), std::move(message)};
  if (message.empty()) return absl::InternalError(compiler + " failed, and gave no message");
  // Another try may go better, so these are not the source's fault.
  for (const char* accident : {"No space left on device", "signal terminated", "out of memory"}) {
    if (absl::StrContains(message, accident)) return absl::ResourceExhaustedError(message);
  }
  return absl::InvalidArgumentError(message);
}

}  // namespace tilepipe::detail
