#include <cstdlib>
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>
#include <vector>

#include <tilepipe/runtime/device/detail/float_environment.h>
#include <tilepipe/runtime/device/shared_library.h>

namespace tilepipe {
namespace {

std::string path_of(void* handle) {
  link_map* map = nullptr;
  return dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

// The program's run path, $LD_LIBRARY_PATH and the system's folders.
std::vector<std::string> loader_folders() {
  const std::unique_ptr<void, int (*)(void*)> program(dlopen(nullptr, RTLD_LAZY), dlclose);
  Dl_serinfo sizes{};
  if (program == nullptr || dlinfo(program.get(), RTLD_DI_SERINFOSIZE, &sizes) != 0) return {};
  // The folders and their names follow the first element.
  std::vector<Dl_serinfo> room(sizes.dls_size / sizeof sizes + 1, sizes);
  if (dlinfo(program.get(), RTLD_DI_SERINFO, room.data()) != 0) return {};
  std::vector<std::string> folders;
  for (const Dl_serpath& folder : std::span(&room[0].dls_serpath[0], sizes.dls_cnt))
    folders.emplace_back(folder.dls_name);
  return folders;
}

// Those that exist, the best first.
std::vector<std::string> toolkit_files(const std::string& file) {
  std::vector<std::string> paths;
  if (void* loaded = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
    paths.push_back(path_of(loaded));
    dlclose(loaded);
  }
  std::vector<std::string> folders = loader_folders();
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const char* root = std::getenv(variable)) folders.push_back(std::string(root) + "/lib64");
  }
#ifdef TILEPIPE_CUDA_LIBRARY_DIR
  folders.emplace_back(TILEPIPE_CUDA_LIBRARY_DIR);
#endif
  folders.emplace_back("/usr/local/cuda/lib64");
  for (std::string& path : folders) {
    if (access(path.append("/").append(file).c_str(), R_OK) == 0) paths.push_back(path);
  }
  return paths;
}

}  // namespace

absl::StatusOr<SharedLibrary> SharedLibrary::open(std::span<const std::string> paths, int flags) {
  // A library that was linked with -ffast-math or -mpc32 sets the modes of the thread that loads
  // it.
  const detail::DefaultFloatEnvironment environment;
  std::string reason;
  for (const std::string& path : paths) {
    if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | flags)) {
      return SharedLibrary(path, std::shared_ptr<void>(handle, dlclose));
    }
    const char* error = dlerror();
    if (reason.empty() && error != nullptr) reason = error;
  }
  return absl::NotFoundError(reason);
}

absl::StatusOr<SharedLibrary> SharedLibrary::open(std::span<const std::string> paths) {
  return open(paths, 0);
}

absl::StatusOr<SharedLibrary> SharedLibrary::open_by_name(const std::string& file) {
  return open({&file, 1}, RTLD_NODELETE);
}

absl::StatusOr<SharedLibrary> SharedLibrary::open_from_toolkit(const std::string& file) {
  std::vector<std::string> paths = toolkit_files(file);
  paths.push_back(file);
  // NVIDIA's libraries have threads and exit handlers of their own, and are not safe to unload.
  return open(paths, RTLD_NODELETE);
}

absl::StatusOr<std::string> SharedLibrary::locate_in_toolkit(const std::string& file) {
  if (std::vector<std::string> paths = toolkit_files(file); !paths.empty()) return paths.front();
  const absl::StatusOr<SharedLibrary> library = open_from_toolkit(file);
  if (!library.ok()) return library.status();
  return path_of(library->handle_.get());
}

absl::StatusOr<void*> SharedLibrary::address_of(const char* name) const {
  if (void* address = dlsym(handle_.get(), name)) return address;
  return absl::FailedPreconditionError(path_ + " has no " + name + "; it may be too old");
}

}  // namespace tilepipe
