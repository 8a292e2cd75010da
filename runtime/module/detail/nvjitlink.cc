#include <nvJitLink.h>
#include <vector>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/device/shared_library.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/module/detail/compiler.h>
#include <tilepipe/runtime/module/detail/process.h>

namespace tilepipe::detail {
namespace {

// clang-format off
#define TILEPIPE_LINKER_FUNCTIONS(X)                                                        \
  X(nvJitLinkCreate) X(nvJitLinkDestroy) X(nvJitLinkAddData) X(nvJitLinkComplete)           \
  X(nvJitLinkGetLinkedCubinSize) X(nvJitLinkGetLinkedCubin) X(nvJitLinkGetLinkedPtxSize)    \
  X(nvJitLinkGetLinkedPtx) X(nvJitLinkGetErrorLogSize) X(nvJitLinkGetErrorLog)              \
  X(nvJitLinkGetInfoLogSize) X(nvJitLinkGetInfoLog)
// clang-format on

struct Linker {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TILEPIPE_DECLARE(function) decltype(&::function) function = nullptr;
  TILEPIPE_LINKER_FUNCTIONS(TILEPIPE_DECLARE)
#undef TILEPIPE_DECLARE
};

absl::StatusOr<Linker> load_linker() {
  const auto library =
      SharedLibrary::open_from_toolkit("libnvJitLink.so." TILEPIPE_QUOTE(TILEPIPE_CUDA_MAJOR));
  TILEPIPE_RETURN_IF_ERROR(
      in_context("nvJitLink is missing; set CUDA_HOME to the CUDA Toolkit", library.status()));
  Linker linker;
  absl::Status found;
#define TILEPIPE_FIND(function) found.Update(library->find(#function, linker.function));
  TILEPIPE_LINKER_FUNCTIONS(TILEPIPE_FIND)
#undef TILEPIPE_FIND
  TILEPIPE_RETURN_IF_ERROR(found);
  return linker;
}

// Empty if the linker has none.
template <class GetSize, class Get>
std::string fetch(nvJitLinkHandle link, GetSize get_size, Get get) {
  size_t size = 0;
  if (get_size(link, &size) != NVJITLINK_SUCCESS) return "";
  std::string bytes(size, '\0');
  return get(link, bytes.data()) == NVJITLINK_SUCCESS ? bytes : "";
}

std::string as_text(const std::string& bytes) { return bytes.substr(0, bytes.find('\0')); }

std::vector<std::string> flags_for(const std::string& arch, const ModuleOptions& options,
                                   GpuCode code) {
  const int exact = *options.fast_math ? 0 : 1;
  const bool debug = options.mode == BuildMode::kDebug;
  const int level = debug ? 0 : *options.optimization_level;
  // Code is generated here, so NVRTC's flags for arithmetic have to be given again.
  std::vector<std::string> flags{"-arch=" + arch,
                                 "-lto",
                                 "-no-cache",
                                 "-Xptxas=-v",
                                 level == 0 ? "-O0" : "-O3",  // The linker has no others.
                                 absl::StrFormat("-Xptxas=-O%d", level),
                                 absl::StrFormat("-fma=%d", *options.fuse_fp ? 1 : 0),
                                 absl::StrFormat("-ftz=%d", 1 - exact),
                                 absl::StrFormat("-prec-div=%d", exact),
                                 absl::StrFormat("-prec-sqrt=%d", exact)};
  if (debug || *options.lineinfo) flags.emplace_back("-lineinfo");
  if (code == GpuCode::kPtx) flags.emplace_back("-ptx");
  return flags;
}

nvJitLinkInputType type_of(LinkInput::Kind kind) {
  if (kind == LinkInput::Kind::kPtx) return NVJITLINK_INPUT_PTX;
  return kind == LinkInput::Kind::kFatbin ? NVJITLINK_INPUT_FATBIN : NVJITLINK_INPUT_LTOIR;
}

}  // namespace

absl::StatusOr<CacheEntry> link_for_gpu(std::span<const LinkInput> inputs, const std::string& arch,
                                        const ModuleOptions& options, GpuCode code) {
  static const absl::StatusOr<Linker> kLinker = load_linker();
  TILEPIPE_ASSIGN_OR_RETURN(const Linker api, kLinker);
  const std::vector<std::string> flags = flags_for(arch, options, code);
  nvJitLinkHandle link = nullptr;
  nvJitLinkResult result =
      api.nvJitLinkCreate(&link, static_cast<u32>(flags.size()), c_strings(flags).data());
  if (link == nullptr) return absl::InternalError("nvJitLink cannot start");
  const absl::Cleanup destroy = [&] { api.nvJitLinkDestroy(&link); };
  for (size_t i = 0; i < inputs.size() && result == NVJITLINK_SUCCESS; ++i) {
    const std::string& bytes = inputs[i].bytes;
    const size_t terminator = inputs[i].kind == LinkInput::Kind::kPtx ? 1 : 0;
    result =
        api.nvJitLinkAddData(link, type_of(inputs[i].kind), bytes.data(), bytes.size() + terminator,
                             absl::StrFormat("input %d", i).c_str());
  }
  if (result == NVJITLINK_SUCCESS) result = api.nvJitLinkComplete(link);
  CacheEntry entry;
  if (result == NVJITLINK_SUCCESS) {
    entry.binary =
        code == GpuCode::kPtx
            ? as_text(fetch(link, api.nvJitLinkGetLinkedPtxSize, api.nvJitLinkGetLinkedPtx))
            : fetch(link, api.nvJitLinkGetLinkedCubinSize, api.nvJitLinkGetLinkedCubin);
  }
  const std::string errors =
      as_text(fetch(link, api.nvJitLinkGetErrorLogSize, api.nvJitLinkGetErrorLog));
  if (entry.binary.empty()) return bad_argument("linking failed with code %d: %s", result, errors);
  entry.log = errors + as_text(fetch(link, api.nvJitLinkGetInfoLogSize, api.nvJitLinkGetInfoLog));
  return entry;
}

}  // namespace tilepipe::detail
