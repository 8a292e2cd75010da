// `Recipe`: one kernel for one target, with all that it is made from.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/device/detail/backend.h>
#include <tilepipe/runtime/module/detail/compiler.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe::detail {

// A module as its kernels are built from it.
struct ModuleContents {
  std::string name;
  absl::StatusOr<std::shared_ptr<const Sources>> sources;
  ModuleOptions options;
  std::vector<DeviceLibrary> libraries = {};
  bool built_in = false;
};

struct Target {
  std::string arch;
  bool simulated = false;  // For the host's compiler.
  bool probed = false;
  bool ptx = false;  // For a `ptx:` device.
};

class Recipe {
 public:
  // `options` lacks no value but `optimization_level`.
  static absl::StatusOr<Recipe> make(const ModuleContents& module, const ModuleOptions& options,
                                     const std::string& type, const Target& target);

  // A digest of everything but the tools, so that a precompiled kernel is found without them.
  const std::string& key() const { return key_; }
  // Not where flags let the compiler read other files.
  bool key_covers_all() const { return !target_.simulated || !reads_other_files(options_); }
  const std::string& type() const { return type_; }
  absl::StatusOr<GpuCode> code() const;
  std::string precompiled_file() const {
    return file_name(key_, target_.ptx ? GpuCode::kPtx : GpuCode::kCubin);
  }
  // A digest of the compiler and of the libraries' versions.
  absl::StatusOr<std::string> tools() const;

  absl::StatusOr<CacheEntry> compile() const;
  // From a precompiled folder, else from the cache, else compiled and then cached.
  absl::StatusOr<CacheEntry> find_or_compile() const;
  absl::StatusOr<KernelImage> load(CacheEntry entry) const;

 private:
  Recipe() = default;
  std::string file_name(const std::string& hash, GpuCode code) const;
  absl::StatusOr<CacheEntry> compile_and_link() const;

  std::string name_;
  std::string type_;
  Target target_;
  ModuleOptions options_;
  std::shared_ptr<const Sources> sources_;  // `unit_` points into them.
  TranslationUnit unit_;
  std::vector<DeviceLibrary> libraries_;
  std::string key_;
};

struct ModuleAccess {
  static absl::StatusOr<Recipe> recipe(const Module& module, const std::string& type,
                                       const Target& target, const ModuleOptions& overrides);
  static std::shared_ptr<ModuleState> state(const Module& module);
  static absl::Status change(Module& module, absl::FunctionRef<absl::Status(ModuleContents&)> edit);
};

std::string options_digest(const ModuleOptions& options);

}  // namespace tilepipe::detail
