#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <nvrtc.h>

#include <tilepipe/runtime/device/shared_library.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/detail/compiler.h>
#include <tilepipe/runtime/module/detail/process.h>
#include <tilepipe/runtime/module/detail/scratch.h>

namespace tilepipe::detail {
namespace {

// clang-format off
#define TILEPIPE_NVRTC_FUNCTIONS(X)                                                       \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram)     \
  X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog)                  \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)                 \
  X(nvrtcGetLTOIRSize) X(nvrtcGetLTOIR) X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs)
// clang-format on

constexpr const char* kLibrary = "libnvrtc.so." TILEPIPE_QUOTE(TILEPIPE_CUDA_MAJOR);
constexpr const char* kMissing = "NVRTC is missing; set CUDA_HOME to the CUDA Toolkit";

// $TILEPIPE_NVRTC is the path of another than the Toolkit's, which may be of another major version.
absl::StatusOr<std::string> chosen_library() {
  const char* path = std::getenv("TILEPIPE_NVRTC");
  if (path == nullptr || *path == '\0') return std::string();
  TILEPIPE_RETURN_IF_ERROR(in_context("TILEPIPE_NVRTC", InputFile::open(path).status()));
  return std::filesystem::absolute(path).string();
}

// 90 from "sm_90a".
int number_of(const std::string& arch) {
  return static_cast<int>(std::strtol(arch.c_str() + 3, nullptr, 10));
}

struct Nvrtc {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TILEPIPE_DECLARE(function) decltype(&::function) function = nullptr;
  TILEPIPE_NVRTC_FUNCTIONS(TILEPIPE_DECLARE)
#undef TILEPIPE_DECLARE
  int major = 0;
  int minor = 0;
  std::vector<int> archs;  // Ascending.

  absl::Status status_of(nvrtcResult result) const {
    return result == NVRTC_SUCCESS ? absl::OkStatus()
                                   : absl::InternalError(nvrtcGetErrorString(result));
  }

  absl::StatusOr<std::string> fetch(nvrtcProgram program, decltype(nvrtcGetPTXSize) get_size,
                                    decltype(nvrtcGetPTX) get, bool text) const {
    size_t size = 0;
    TILEPIPE_RETURN_IF_ERROR(status_of(get_size(program, &size)));
    std::string bytes(size, '\0');
    TILEPIPE_RETURN_IF_ERROR(status_of(get(program, bytes.data())));
    if (text) std::erase(bytes, '\0');  // Its terminator, and that of ptxas's part of a log.
    return bytes;
  }

  // For a GPU that it does not know, the newest before it, whose PTX the driver can compile.
  absl::StatusOr<std::string> target_for(const std::string& arch, GpuCode code) const {
    const auto after = std::ranges::upper_bound(archs, number_of(arch));
    if (after == archs.begin())
      return bad_argument("the arch is %s, which NVRTC %d.%d does not support", arch, major, minor);
    if (after[-1] != number_of(arch)) return absl::StrFormat("compute_%d", after[-1]);
    return code == GpuCode::kCubin ? arch : "compute" + arch.substr(2);
  }

  std::vector<std::string> flags_for(const ModuleOptions& options, GpuCode code) const {
    std::vector<std::string> flags{"--std=c++20", "--device-as-default-execution-space",
                                   "--no-source-include", "--ptxas-options=-v"};
    const bool modern = std::pair(major, minor) >= std::pair(12, 9);
    // A hit in the driver's own cache would come without ptxas's log.
    if (modern) flags.emplace_back("--no-cache");
    if (*options.fast_math) flags.emplace_back("--use_fast_math");
    flags.emplace_back(*options.fuse_fp ? "--fmad=true" : "--fmad=false");
    const int level = *options.optimization_level;
    if (options.mode == BuildMode::kDebug) {
      flags.insert(flags.end(), {"-D_DEBUG", "--device-debug"});  // Which has line information.
    } else {
      flags.emplace_back("-DNDEBUG");
      if (*options.lineinfo) flags.emplace_back("--generate-line-info");
      constexpr std::array kHaste{"max", "mid", "min"};
      if (level < 3) {
        flags.push_back(modern ? absl::StrFormat("--Ofast-compile=%s", kHaste.at(level))
                               : absl::StrFormat("--ptxas-options=-O%d", level));
      }
    }
    if (code >= GpuCode::kRelocatablePtx) flags.emplace_back("--relocatable-device-code=true");
    if (code == GpuCode::kLtoIr) flags.emplace_back("-dlto");
    return flags;
  }
};

absl::StatusOr<Nvrtc> load_nvrtc() {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string chosen, chosen_library());
  const auto library = chosen.empty() ? SharedLibrary::open_from_toolkit(kLibrary)
                                      : SharedLibrary::open_by_name(chosen);
  TILEPIPE_RETURN_IF_ERROR(
      in_context(chosen.empty() ? kMissing : "TILEPIPE_NVRTC", library.status()));
  Nvrtc nvrtc;
  absl::Status found;
#define TILEPIPE_FIND(function) found.Update(library->find(#function, nvrtc.function));
  TILEPIPE_NVRTC_FUNCTIONS(TILEPIPE_FIND)
#undef TILEPIPE_FIND
  TILEPIPE_RETURN_IF_ERROR(found);
  TILEPIPE_RETURN_IF_ERROR(nvrtc.status_of(nvrtc.nvrtcVersion(&nvrtc.major, &nvrtc.minor)));
  int count = 0;
  TILEPIPE_RETURN_IF_ERROR(nvrtc.status_of(nvrtc.nvrtcGetNumSupportedArchs(&count)));
  nvrtc.archs.resize(count);
  TILEPIPE_RETURN_IF_ERROR(nvrtc.status_of(nvrtc.nvrtcGetSupportedArchs(nvrtc.archs.data())));
  std::ranges::sort(nvrtc.archs);
  // NVRTC asks for this by name alone, which works off the loader's path only if it is loaded
  // already. If it is missing here too, the compile says so.
  const std::string builtins =
      absl::StrFormat("libnvrtc-builtins.so.%d.%d", nvrtc.major, nvrtc.minor);
  (chosen.empty()
       ? SharedLibrary::open_from_toolkit(builtins)
       : SharedLibrary::open_by_name(std::filesystem::path(chosen).replace_filename(builtins)))
      .IgnoreError();
  return nvrtc;
}

absl::StatusOr<const Nvrtc*> nvrtc() {
  static const absl::StatusOr<Nvrtc> kNvrtc = load_nvrtc();
  TILEPIPE_RETURN_IF_ERROR(kNvrtc.status());
  return &*kNvrtc;
}

// Asking NVRTC would mean loading it, which takes far longer than a cache hit, and its version
// does not tell patch releases apart.
absl::StatusOr<std::string> fingerprint() {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string chosen, chosen_library());
  if (!chosen.empty()) return digest_of_library(chosen);
  const absl::StatusOr<std::string> path = SharedLibrary::locate_in_toolkit(kLibrary);
  TILEPIPE_RETURN_IF_ERROR(in_context(kMissing, path.status()));
  return digest_of_library(*path);
}

// NVRTC puts the working folder before each name that is no absolute path, such as an embedded
// header's. A report would then point at no file, and a cached one at another process's folder.
std::string with_given_names(const std::string& ptx, const TranslationUnit& unit) {
  std::error_code ignored;
  const std::string folder = (std::filesystem::current_path(ignored) / "").string();
  const auto is_given = [&](const std::string& name) {
    return unit.text.find(name) != std::string::npos ||
           std::ranges::any_of(unit.headers, [&](const auto& header) {
             return header.second.find(name) != std::string_view::npos;
           });
  };
  std::vector<std::string> lines = absl::StrSplit(ptx, '\n');
  for (std::string& line : lines) {
    if (!line.starts_with("\t.file")) continue;
    const size_t quote = line.find('"' + folder);
    if (quote != std::string::npos && !is_given(line.substr(quote, line.rfind('"') - quote)))
      line.erase(quote + 1, folder.size());
  }
  return absl::StrJoin(lines, "\n");
}

absl::StatusOr<CacheEntry> compile(const Nvrtc& api, const TranslationUnit& unit,
                                   const std::vector<std::string>& flags, GpuCode code) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : unit.headers) {
    names.push_back(name.c_str());
    texts.push_back(text.data());
  }
  nvrtcProgram program = nullptr;
  TILEPIPE_RETURN_IF_ERROR(api.status_of(
      api.nvrtcCreateProgram(&program, unit.text.c_str(), "module.cu",
                             static_cast<int>(names.size()), texts.data(), names.data())));
  const absl::Cleanup destroy = [&] { api.nvrtcDestroyProgram(&program); };
  const nvrtcResult compiled =
      api.nvrtcCompileProgram(program, static_cast<int>(flags.size()), c_strings(flags).data());
  TILEPIPE_ASSIGN_OR_RETURN(std::string log, api.fetch(program, api.nvrtcGetProgramLogSize,
                                                       api.nvrtcGetProgramLog, true));
  if (compiled == NVRTC_ERROR_COMPILATION || compiled == NVRTC_ERROR_INVALID_OPTION)
    return absl::InvalidArgumentError(log);
  TILEPIPE_RETURN_IF_ERROR(in_context(log, api.status_of(compiled)));
  TILEPIPE_ASSIGN_OR_RETURN(
      std::string binary, code == GpuCode::kCubin
                              ? api.fetch(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, false)
                          : code == GpuCode::kLtoIr
                              ? api.fetch(program, api.nvrtcGetLTOIRSize, api.nvrtcGetLTOIR, false)
                              : api.fetch(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX, true));
  if (code == GpuCode::kPtx) binary = with_given_names(binary, unit);
  return CacheEntry{std::move(binary), std::move(log)};
}

}  // namespace

absl::StatusOr<std::string> nvrtc_version() {
  TILEPIPE_ASSIGN_OR_RETURN(const Nvrtc* api, nvrtc());
  return absl::StrFormat("%d.%d", api->major, api->minor);
}

absl::StatusOr<std::string> nvrtc_identity() {
  static const absl::StatusOr<std::string> kIdentity = fingerprint();
  return kIdentity;
}

absl::StatusOr<bool> nvrtc_knows(const std::string& arch) {
  // The oldest supported Toolkit has these.
  if (arch == "sm_90a" || arch == "sm_100a" || arch == "sm_120a") return true;
  TILEPIPE_ASSIGN_OR_RETURN(const Nvrtc* api, nvrtc());
  return std::ranges::binary_search(api->archs, number_of(arch));
}

absl::StatusOr<CacheEntry> compile_with_nvrtc(const TranslationUnit& unit, const std::string& arch,
                                              const ModuleOptions& options, GpuCode code) {
  TILEPIPE_ASSIGN_OR_RETURN(const Nvrtc* api, nvrtc());
  TILEPIPE_ASSIGN_OR_RETURN(const std::string target, api->target_for(arch, code));
  std::vector<std::string> flags = api->flags_for(options, code);
  flags.push_back("--gpu-architecture=" + target);
  // The profiler is one for the process, so a traced compile runs alone.
  static std::shared_mutex profiler;
  if (!*options.compile_time_trace) {
    const std::shared_lock lock(profiler);
    return compile(*api, unit, flags, code);
  }
  TILEPIPE_ASSIGN_OR_RETURN(const ScratchFolder scratch, ScratchFolder::create());
  const std::string stem = scratch.path() / "trace";
  flags.push_back("--fdevice-time-trace=" + stem);
  const std::lock_guard lock(profiler);
  TILEPIPE_ASSIGN_OR_RETURN(CacheEntry entry, compile(*api, unit, flags, code));
  TILEPIPE_ASSIGN_OR_RETURN(entry.trace, read_file(stem + ".json"));
  return entry;
}

}  // namespace tilepipe::detail
