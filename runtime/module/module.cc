#include <tilepipe/runtime/module/detail/recipe.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe {
namespace detail {

// A module between two changes.
struct ModuleState {
  struct Resolved {
    ModuleOptions options;
    std::string digest;
  };

  explicit ModuleState(ModuleContents from) : contents(std::move(from)) {}

  // The global config is read at the first use, so that changing it alone reloads nothing.
  const Resolved& resolved() {
    std::call_once(once_, [this] {
      resolved_.options =
          merged(contents.options, contents.built_in ? default_options() : get_global_config());
      std::string& digest = resolved_.digest;
      digest = digest_of({contents.sources.ok() ? (*contents.sources)->digest : "",
                          options_digest(resolved_.options), contents.built_in ? "built in" : ""});
      for (const DeviceLibrary& library : contents.libraries)
        digest = digest_of({digest, library.name, library.version});
    });
    return resolved_;
  }

  absl::StatusOr<Recipe> recipe(const std::string& type, const Target& target,
                                const ModuleOptions& overrides) {
    TILEPIPE_RETURN_IF_ERROR(check_options(overrides));
    return Recipe::make(contents, merged(overrides, resolved().options), type, target);
  }

  // Only faults of the source are remembered. A missing compiler or a full disk may be mended.
  absl::StatusOr<CacheEntry> find_or_compile(const Recipe& recipe) {
    Build& build = build_of(recipe.key());
    const std::lock_guard lock(build.mutex);
    TILEPIPE_RETURN_IF_ERROR(build.failure);
    absl::StatusOr<CacheEntry> entry = recipe.find_or_compile();
    if (absl::IsInvalidArgument(entry.status())) build.failure = entry.status();
    return entry;
  }

  const ModuleContents contents;

 private:
  // While one device has a kernel compiled, the others wait, and then find it in the cache.
  struct Build {
    std::mutex mutex;
    absl::Status failure;
  };

  Build& build_of(const std::string& key) {
    const std::lock_guard lock(mutex_);
    return builds_[key];
  }

  std::once_flag once_;
  Resolved resolved_;
  std::mutex mutex_;
  std::map<std::string, Build> builds_;
};

std::shared_ptr<ModuleState> ModuleAccess::state(const Module& module) {
  const std::lock_guard lock(module.mutex_);
  return module.state_;
}

absl::StatusOr<Recipe> ModuleAccess::recipe(const Module& module, const std::string& type,
                                            const Target& target, const ModuleOptions& overrides) {
  return state(module)->recipe(type, target, overrides);
}

absl::Status ModuleAccess::change(Module& module,
                                  absl::FunctionRef<absl::Status(ModuleContents&)> edit) {
  const std::lock_guard lock(module.mutex_);
  ModuleContents contents = module.state_->contents;
  TILEPIPE_RETURN_IF_ERROR(edit(contents));
  module.state_ = std::make_shared<ModuleState>(std::move(contents));
  return absl::OkStatus();
}

}  // namespace detail

namespace {

using detail::CacheEntry;
using detail::ModuleAccess;
using detail::ModuleContents;
using detail::ModuleState;
using detail::Recipe;
using detail::Sources;

ModuleContents contents_of(std::string name, absl::StatusOr<Sources> sources) {
  ModuleContents contents{std::move(name), absl::UnknownError(""), detail::options_of_new_module()};
  if (sources.ok()) {
    contents.sources = std::make_shared<const Sources>(*std::move(sources));
  } else {
    contents.sources = sources.status();
  }
  return contents;
}

absl::StatusOr<Cubin> as_cubin(absl::StatusOr<CacheEntry> entry) {
  TILEPIPE_RETURN_IF_ERROR(entry.status());
  return Cubin{std::move(entry->binary), std::move(entry->log), std::move(entry->trace),
               std::move(entry->linked)};
}

}  // namespace

Module::Module(std::shared_ptr<ModuleState> state) : state_(std::move(state)) {}

Module::Module(const std::string& name, const std::string& source,
               const std::map<std::string, std::string>& headers)
    : Module(std::make_shared<ModuleState>(
          contents_of(name, Sources::of_text(name, source, headers)))) {}

absl::StatusOr<Module> Module::from_file(const std::string& path) {
  ModuleContents contents = contents_of(path, Sources::of_file(path));
  TILEPIPE_RETURN_IF_ERROR(contents.sources.status());
  return Module(std::make_shared<ModuleState>(std::move(contents)));
}

Module Module::built_in(const std::string& name, const std::string& source,
                        const std::map<std::string, std::string>& headers) {
  ModuleContents contents = contents_of(name, Sources::of_text(name, source, headers));
  contents.options =
      detail::merged({.fuse_fp = false, .cpu_compiler_flags = ""}, detail::default_options());
  contents.built_in = true;
  return Module(std::make_shared<ModuleState>(std::move(contents)));
}

Module::Module(const Module& other) : state_(ModuleAccess::state(other)) {}

Module& Module::operator=(const Module& other) {
  if (this == &other) return *this;
  std::shared_ptr<ModuleState> state = ModuleAccess::state(other);
  const std::lock_guard lock(mutex_);
  state_ = std::move(state);
  return *this;
}

Module::~Module() = default;

std::string Module::name() const { return ModuleAccess::state(*this)->contents.name; }

ModuleOptions Module::resolved_options() const {
  return ModuleAccess::state(*this)->resolved().options;
}

void Module::link(DeviceLibrary library) {
  ModuleAccess::change(*this, [&](ModuleContents& contents) {
    std::erase_if(contents.libraries, [&](const auto& old) { return old.name == library.name; });
    contents.libraries.push_back(std::move(library));
    return absl::OkStatus();
  }).IgnoreError();
}

absl::StatusOr<Kernel> Module::kernel(const DeviceContext& device, const std::string& type,
                                      const ModuleOptions& overrides) const {
  const std::shared_ptr<ModuleState> state = ModuleAccess::state(*this);
  const std::string key = state->resolved().digest + detail::brief_text(overrides) + "\n" + type;
  return Kernel::load(device, key, [&]() -> absl::StatusOr<detail::KernelImage> {
    const DeviceInfo& info = device.info();
    TILEPIPE_ASSIGN_OR_RETURN(
        const Recipe recipe,
        state->recipe(type, {info.arch, info.runs_host_code(), info.probed, info.ptx}, overrides));
    TILEPIPE_ASSIGN_OR_RETURN(CacheEntry entry, state->find_or_compile(recipe));
    return recipe.load(std::move(entry));
  });
}

absl::StatusOr<Cubin> Module::find_or_compile_for_gpu(const std::string& type,
                                                      const GpuTarget& target,
                                                      const ModuleOptions& overrides) const {
  const std::shared_ptr<ModuleState> state = ModuleAccess::state(*this);
  TILEPIPE_ASSIGN_OR_RETURN(const Recipe recipe,
                            state->recipe(type, {target.arch, false, target.probed}, overrides));
  return as_cubin(state->find_or_compile(recipe));
}

absl::StatusOr<Cubin> Module::compile_for_gpu(const std::string& type, const GpuTarget& target,
                                              const ModuleOptions& overrides) const {
  TILEPIPE_ASSIGN_OR_RETURN(
      const Recipe recipe,
      ModuleAccess::recipe(*this, type, {target.arch, false, target.probed}, overrides));
  return as_cubin(recipe.compile());
}

absl::Status set_module_options(const ModuleOptions& options, Module& module) {
  return ModuleAccess::change(module, [&](ModuleContents& contents) {
    contents.options = detail::merged(options, contents.options);
    return detail::check_options(options);
  });
}

absl::Status set_module_options(const OptionText& text, Module& module) {
  return ModuleAccess::change(module, [&](ModuleContents& contents) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(contents.options, parse_options(text, contents.options));
    return absl::OkStatus();
  });
}

ModuleOptions get_module_options(const Module& module) {
  return ModuleAccess::state(module)->contents.options;
}

Toolchain Toolchain::find() {
  return {detail::nvrtc_version(), detail::host_compiler_path(), detail::cache_folder()};
}

}  // namespace tilepipe
