#include <array>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/shared_library.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/module/detail/compiler.h>
#include <tilepipe/runtime/module/detail/mathdx_api.h>
#include <tilepipe/runtime/module/mathdx.h>

namespace tilepipe {
namespace {

using detail::MathdxDescriptor;
using Handle = long long;

struct Mathdx {
  SharedLibrary library;
  std::string version = {};

  // Each function returns 0 for success. The arguments must have exactly the parameters' types.
  template <class... Args> absl::Status call(const std::string& name, Args... args) const {
    int (*function)(Args...) = nullptr;
    TILEPIPE_RETURN_IF_ERROR(library.find(name.c_str(), function));
    const int code = function(args...);
    if (code == 0) return absl::OkStatus();
    return absl::UnimplementedError(absl::StrFormat("%s gave the status %d", name, code));
  }
};

absl::StatusOr<std::string> locate() {
  if (const char* chosen = std::getenv("TILEPIPE_MATHDX"); chosen != nullptr && *chosen != '\0') {
    if (access(chosen, R_OK) == 0) return std::filesystem::absolute(chosen).string();
    return absl::NotFoundError(
        absl::StrFormat("TILEPIPE_MATHDX is '%s', which is no file", chosen));
  }
  const std::string file = "libmathdx.so.0";
  if (auto path = SharedLibrary::locate_in_toolkit(file); path.ok()) return path;
  if (const char* conda = std::getenv("CONDA_PREFIX")) {
    if (std::string path = std::string(conda) + "/lib/" + file; access(path.c_str(), R_OK) == 0)
      return path;
  }
  return absl::NotFoundError("libmathdx is missing; set TILEPIPE_MATHDX to " + file);
}

const absl::StatusOr<std::string>& library_path() {
  static const absl::StatusOr<std::string> kPath = locate();
  return kPath;
}

absl::StatusOr<Mathdx> load() {
  TILEPIPE_RETURN_IF_ERROR(library_path().status());
  // It needs NVRTC, which the loader finds off its own path only if that is open already.
  TILEPIPE_ASSIGN_OR_RETURN(const std::string nvrtc, detail::nvrtc_version());
  const absl::StatusOr<SharedLibrary> library = SharedLibrary::open(std::array{*library_path()});
  TILEPIPE_RETURN_IF_ERROR(in_context("libmathdx does not load", library.status()));
  const std::string linker = "libnvJitLink.so." + nvrtc.substr(0, nvrtc.find('.'));
  TILEPIPE_RETURN_IF_ERROR(
      in_context("libmathdx needs nvJitLink", SharedLibrary::open_from_toolkit(linker).status()));
  Mathdx api{*library};
  std::array<int, 3> version{};
  TILEPIPE_RETURN_IF_ERROR(api.call("mathdxGetVersionEx", &version[0], &version[1], &version[2]));
  api.version = absl::StrJoin(version, ".");
  return api;
}

// Never destroyed, since NVIDIA's libraries are not safe to unload.
const absl::StatusOr<Mathdx>& mathdx() {
  static const auto* const kMathdx = new absl::StatusOr<Mathdx>(load());
  return *kMathdx;
}

// `what` is "LTOIR" or "UniversalFATBIN".
absl::StatusOr<std::string> generate(const Mathdx& api, const MathdxDescriptor& descriptor,
                                     const std::string& what) {
  static std::mutex mutex;  // The library does not say that it is thread-safe.
  const std::lock_guard lock(mutex);
  const auto call = [&](const std::string& name, auto... args) {
    return api.call(descriptor.prefix + name, args...);
  };
  Handle handle = 0;
  TILEPIPE_RETURN_IF_ERROR(call("CreateDescriptor", &handle));
  const absl::Cleanup destroy = [&] { call("DestroyDescriptor", handle).IgnoreError(); };
  for (const auto& [id, values] : descriptor.operators) {
    TILEPIPE_RETURN_IF_ERROR(
        values.size() == 1 ? call("SetOperatorInt64", handle, id, values[0])
                           : call("SetOperatorInt64s", handle, id, values.size(), values.data()));
  }
  constexpr int kSymbolName = 0;
  TILEPIPE_RETURN_IF_ERROR(call("SetOptionStr", handle, kSymbolName, descriptor.symbol.c_str()));
  size_t size = 0;
  TILEPIPE_RETURN_IF_ERROR(call("Get" + what + "Size", handle, &size));
  std::string bytes(size, '\0');
  TILEPIPE_RETURN_IF_ERROR(call("Get" + what, handle, size, bytes.data()));
  for (const std::map<int, long long>& alternatives : descriptor.limits) {
    absl::Status known;
    for (const auto& [trait, limit] : alternatives) {
      long long value = 0;
      known = call("GetTraitInt64", handle, trait, &value);
      if (known.ok() && value > limit) {
        return absl::UnimplementedError(
            absl::StrFormat("its trait %d is %d, and the tiles allow %d", trait, value, limit));
      }
      if (known.ok()) break;
    }
    TILEPIPE_RETURN_IF_ERROR(known);
  }
  return bytes;
}

absl::StatusOr<std::string> find_or_generate(const MathdxDescriptor& descriptor,
                                             const std::string& what, const std::string& key,
                                             const char* extension) {
  TILEPIPE_RETURN_IF_ERROR(mathdx().status());
  TILEPIPE_ASSIGN_OR_RETURN(const std::string nvrtc, detail::nvrtc_identity());
  TILEPIPE_ASSIGN_OR_RETURN(
      detail::CacheEntry entry,
      detail::find_or_build(detail::digest_of({detail::mathdx_identity(), nvrtc, what, key}),
                            extension, [&] { return generate(*mathdx(), descriptor, what); }));
  return std::move(entry.binary);
}

}  // namespace

absl::StatusOr<std::string> mathdx_version() {
  TILEPIPE_RETURN_IF_ERROR(mathdx().status());
  return mathdx()->version;
}

const std::string& detail::mathdx_identity() {
  static const std::string kIdentity =
      library_path().ok() ? digest_of_library(*library_path()).value_or("") : "";
  return kIdentity;
}

absl::StatusOr<std::string> detail::mathdx_lto_ir(const MathdxDescriptor& descriptor) {
  std::string key = descriptor.prefix + descriptor.symbol;
  for (const auto& [id, values] : descriptor.operators)
    absl::StrAppendFormat(&key, " %d=%s", id, absl::StrJoin(values, ","));
  return find_or_generate(descriptor, "LTOIR", key, ".ltoir");
}

absl::StatusOr<std::string> detail::mathdx_solver_fatbin(const MathdxDescriptor& any_solver) {
  MathdxDescriptor unlimited = any_solver;
  unlimited.limits.clear();
  return find_or_generate(unlimited, "UniversalFATBIN", "", ".fatbin");
}

}  // namespace tilepipe
