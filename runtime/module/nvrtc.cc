#include <array>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <nvrtc.h>

#include <tilepipe/runtime/device/shared_library.h>
#include <tilepipe/runtime/module/compiler.h>

namespace tilepipe::detail {
namespace {

constexpr std::array kOptions{"--gpu-architecture=sm_90a", "--std=c++20",
                              "--device-as-default-execution-space", "--ptxas-options=-v"};

// clang-format off
#define TILEPIPE_NVRTC_FUNCTIONS(X)                                                      \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram)    \
  X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog)                 \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN)
// clang-format on

struct Nvrtc {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TILEPIPE_DECLARE(function) decltype(&::function) function = nullptr;
  TILEPIPE_NVRTC_FUNCTIONS(TILEPIPE_DECLARE)
#undef TILEPIPE_DECLARE
  int major = 0;
  int minor = 0;

  absl::Status status_of(nvrtcResult result) const {
    return result == NVRTC_SUCCESS ? absl::OkStatus()
                                   : absl::InternalError(nvrtcGetErrorString(result));
  }
};

absl::StatusOr<Nvrtc> load_nvrtc() {
  const auto library =
      SharedLibrary::open_from_toolkit("libnvrtc.so." TILEPIPE_QUOTE(TILEPIPE_CUDA_MAJOR));
  TILEPIPE_RETURN_IF_ERROR(
      in_context("NVRTC is missing; set CUDA_HOME to the CUDA Toolkit", library.status()));
  Nvrtc nvrtc;
  absl::Status found;
#define TILEPIPE_FIND(function) found.Update(library->find(#function, nvrtc.function));
  TILEPIPE_NVRTC_FUNCTIONS(TILEPIPE_FIND)
#undef TILEPIPE_FIND
  TILEPIPE_RETURN_IF_ERROR(found);
  TILEPIPE_RETURN_IF_ERROR(nvrtc.status_of(nvrtc.nvrtcVersion(&nvrtc.major, &nvrtc.minor)));
  // NVRTC asks for this by name alone, which works off the loader's path only if it is loaded
  // already. If it is missing here too, the compile says so.
  SharedLibrary::open_from_toolkit(
      absl::StrFormat("libnvrtc-builtins.so.%d.%d", nvrtc.major, nvrtc.minor))
      .IgnoreError();
  return nvrtc;
}

const absl::StatusOr<Nvrtc>& nvrtc() {
  static const absl::StatusOr<Nvrtc> kNvrtc = load_nvrtc();
  return kNvrtc;
}

}  // namespace

absl::StatusOr<std::string> nvrtc_identity() {
  TILEPIPE_RETURN_IF_ERROR(nvrtc().status());
  return absl::StrFormat("%d.%d %s", nvrtc()->major, nvrtc()->minor, absl::StrJoin(kOptions, " "));
}

absl::StatusOr<Cubin> compile_with_nvrtc(const TranslationUnit& unit) {
  TILEPIPE_ASSIGN_OR_RETURN(const Nvrtc api, nvrtc());
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : unit.headers) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  for (const EmbeddedHeader& header : embedded_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  TILEPIPE_RETURN_IF_ERROR(api.status_of(
      api.nvrtcCreateProgram(&program, unit.text.c_str(), "module.cu",
                             static_cast<int>(names.size()), texts.data(), names.data())));
  const absl::Cleanup destroy = [&] { api.nvrtcDestroyProgram(&program); };
  const nvrtcResult compiled = api.nvrtcCompileProgram(program, kOptions.size(), kOptions.data());

  Cubin cubin;
  size_t size = 0;
  TILEPIPE_RETURN_IF_ERROR(api.status_of(api.nvrtcGetProgramLogSize(program, &size)));
  cubin.log.resize(size);
  TILEPIPE_RETURN_IF_ERROR(api.status_of(api.nvrtcGetProgramLog(program, cubin.log.data())));
  if (size > 0) cubin.log.pop_back();  // Its terminator.
  if (compiled == NVRTC_ERROR_COMPILATION) return absl::InvalidArgumentError(cubin.log);
  TILEPIPE_RETURN_IF_ERROR(in_context(cubin.log, api.status_of(compiled)));
  TILEPIPE_RETURN_IF_ERROR(api.status_of(api.nvrtcGetCUBINSize(program, &size)));
  cubin.bytes.resize(size);
  TILEPIPE_RETURN_IF_ERROR(api.status_of(api.nvrtcGetCUBIN(program, cubin.bytes.data())));
  return cubin;
}

}  // namespace tilepipe::detail
