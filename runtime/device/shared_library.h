// A library that is loaded only when it is needed, so that one binary starts on any machine.
#pragma once

#include <memory>
#include <span>
#include <string>

#include <absl/status/statusor.h>

// NVIDIA's headers rename many functions by macro, so a name is expanded before it is quoted.
#define TILEPIPE_QUOTE_TOKEN(name) #name
#define TILEPIPE_QUOTE(name) TILEPIPE_QUOTE_TOKEN(name)

namespace tilepipe {

class SharedLibrary {
 public:
  // The first of `paths` that loads; kNotFound, with the loader's reason, if none does.
  static absl::StatusOr<SharedLibrary> open(std::span<const std::string> paths);
  // Wherever the loader finds it. It stays loaded.
  static absl::StatusOr<SharedLibrary> open_by_name(const std::string& file);
  // A library of the CUDA Toolkit, such as "libnvrtc.so.13": one that is loaded already, else in
  // the loader's folders, under $CUDA_HOME and $CUDA_PATH, where the Toolkit was when tilepipe was
  // built, and last in the loader's cache. It stays loaded.
  static absl::StatusOr<SharedLibrary> open_from_toolkit(const std::string& file);
  // That library's path. It loads the library only if nothing but the loader's cache can find it.
  static absl::StatusOr<std::string> locate_in_toolkit(const std::string& file);

  // Points `symbol` at the named function or variable.
  template <class T> absl::Status find(const char* name, T*& symbol) const {
    const absl::StatusOr<void*> address = address_of(name);
    if (address.ok()) symbol = reinterpret_cast<T*>(*address);
    return address.status();
  }
  // Keeps the library loaded.
  const std::shared_ptr<void>& handle() const { return handle_; }

 private:
  SharedLibrary(std::string path, std::shared_ptr<void> handle)
      : path_(std::move(path)), handle_(std::move(handle)) {}
  static absl::StatusOr<SharedLibrary> open(std::span<const std::string> paths, int flags);
  absl::StatusOr<void*> address_of(const char* name) const;

  std::string path_;
  std::shared_ptr<void> handle_;
};

}  // namespace tilepipe
