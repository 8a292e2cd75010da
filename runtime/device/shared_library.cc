#include <cstdlib>
#include <dlfcn.h>
#include <vector>

#include <tilepipe/runtime/device/shared_library.h>

namespace tilepipe {

absl::StatusOr<SharedLibrary> SharedLibrary::open(std::span<const std::string> paths, int flags) {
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

absl::StatusOr<SharedLibrary> SharedLibrary::open_from_toolkit(const std::string& file) {
  std::vector<std::string> paths{file};
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const char* root = std::getenv(variable))
      paths.push_back(std::string(root) + "/lib64/" + file);
  }
#ifdef TILEPIPE_CUDA_LIBRARY_DIR
  paths.push_back(TILEPIPE_CUDA_LIBRARY_DIR "/" + file);
#endif
  paths.push_back("/usr/local/cuda/lib64/" + file);
  // NVIDIA's libraries have threads and exit handlers of their own, and are not safe to unload.
  return open(paths, RTLD_NODELETE);
}

absl::StatusOr<void*> SharedLibrary::address_of(const char* name) const {
  if (void* address = dlsym(handle_.get(), name)) return address;
  return absl::FailedPreconditionError(path_ + " has no " + name + "; it may be too old");
}

}  // namespace tilepipe
