#include <algorithm>
#include <array>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/shared_library.h>
#include <tilepipe/runtime/module/detail/recipe.h>
#include <tilepipe/runtime/module/detail/scratch.h>
#include <tilepipe/runtime/module/mathdx.h>

namespace tilepipe::detail {
namespace {

namespace fs = std::filesystem;

// A type can be no more than a type: no statement, directive, comment or string.
absl::Status check_type(const std::string& type) {
  int depth = 0;
  const auto allowed = [&](char c) {
    depth += static_cast<int>(c == '(') - static_cast<int>(c == ')');
    return depth >= 0 && (absl::ascii_isalnum(static_cast<u8>(c)) ||
                          std::string_view(" _:<>,.={}()+-*").find(c) != std::string_view::npos);
  };
  if (!type.empty() && std::ranges::all_of(type, allowed) && depth == 0) return absl::OkStatus();
  return bad_argument(
      "the kernel is '%s'; it must be the name of a type, such as Gemm<Config{.stages = 4}>",
      absl::CEscape(type));
}

absl::Status check_arch(const std::string& arch) {
  const size_t digits = arch.size() - (arch.ends_with('a') || arch.ends_with('f') ? 1 : 0);
  if (arch.starts_with("sm_") && (digits == 5 || digits == 6) &&
      std::ranges::all_of(arch.substr(3, digits - 3), absl::ascii_isdigit)) {
    return absl::OkStatus();
  }
  return bad_argument("the arch is '%s'; it must be such as sm_90a, sm_100a or sm_120a",
                      absl::CEscape(arch));
}

CompiledOptions compiled(const ModuleOptions& options) {
  return {*options.max_unroll,
          *options.enable_backward,
          *options.enable_mathdx_gemm,
          *options.enable_mathdx_solver,
          *options.enable_mathdx_fft,
          *options.deterministic,
          *options.deterministic_max_records,
          *options.block_dim,
          *options.default_grid_stride};
}

std::string definition_of(const CompiledOptions& options) {
  const auto& [unroll, backward, gemm, solver, fft, mode, records, block, stride] = options;
  return absl::StrFormat(
      "#define TILEPIPE_MODULE_OPTIONS %d, %d, %d, %d, %d, DeterministicMode{%d}, %d, %d, %d\n",
      unroll, backward, gemm, solver, fft, static_cast<int>(mode), records, block, stride);
}

// The libraries that a kernel for a GPU may call.
std::vector<DeviceLibrary> libraries_for(const ModuleContents& module, const TranslationUnit& unit,
                                         const ModuleOptions& options, const Target& target) {
  std::vector<DeviceLibrary> libraries = module.libraries;
  // libmathdx's code has no form that a ptx: device is known to run.
  if (!target.ptx && unit.headers.contains("tilepipe/runtime/isa/mathdx.h"))
    libraries.push_back(mathdx_library(options));
  return libraries;
}

// At most `length` characters that any file system takes.
std::string as_file_name(std::string text, size_t length) {
  std::ranges::replace_if(text, [](u8 c) { return !absl::ascii_isalnum(c) && c != '-'; }, '_');
  return text.substr(0, length);
}

// The loader would give an earlier library of the same path, and a process dies if a file that it
// has mapped is cut short. So it gets a copy of the bytes that were checked.
absl::StatusOr<SharedLibrary> open_copy(const std::string& binary) {
  TILEPIPE_ASSIGN_OR_RETURN(const ScratchFolder scratch, ScratchFolder::create());
  TILEPIPE_RETURN_IF_ERROR(scratch.put("module.so", binary));
  return SharedLibrary::open(std::array{(scratch.path() / "module.so").string()});
}

}  // namespace

std::string options_digest(const ModuleOptions& options) {
  return digest_of({brief_text(options)});
}

absl::StatusOr<Recipe> Recipe::make(const ModuleContents& module, const ModuleOptions& options,
                                    const std::string& type, const Target& target) {
  TILEPIPE_RETURN_IF_ERROR(check_type(type));
  TILEPIPE_RETURN_IF_ERROR(check_arch(target.arch));
  Recipe recipe;
  TILEPIPE_ASSIGN_OR_RETURN(recipe.sources_, module.sources);
  recipe.name_ = module.name;
  recipe.type_ = type;
  recipe.target_ = target;
  // Ops spend their simulated time in the simulator, so a higher level would only slow the build.
  const int host_level = module.built_in ? 1 : 2;
  recipe.options_ = merged(options, {.optimization_level = target.simulated ? host_level : 3});
  if (target.ptx) {
    recipe.options_.cuda_output = CudaOutput::kPtx;
    recipe.options_.lineinfo = true;  // For its reports.
  }

  TranslationUnit& unit = recipe.unit_;
  unit.text = absl::StrFormat(
      "%s%s#include <tilepipe/runtime/isa/entry.h>\n%s"
      "#line 1 \"the kernel's type\"\nTILEPIPE_EXPORT_KERNEL(%s)\n",
      target.probed ? "#define TILEPIPE_PROBE\n" : "", definition_of(compiled(options)),
      recipe.sources_->text, type);
  add_embedded_headers(unit.text, unit.headers);
  for (const auto& [name, text] : recipe.sources_->headers) {
    unit.headers.emplace(name, text);
    add_embedded_headers(text, unit.headers);
  }
  if (!target.simulated) recipe.libraries_ = libraries_for(module, unit, recipe.options_, target);

  std::string& key = recipe.key_;
  key = digest_of({TILEPIPE_VERSION, unit.text, options_digest(recipe.options_), target.arch,
                   target.simulated ? host_target(recipe.options_) : ""});
  for (const auto& [name, text] : unit.headers) key = digest_of({key, name, text});
  for (const DeviceLibrary& library : recipe.libraries_) key = digest_of({key, library.name});
  return recipe;
}

std::string Recipe::file_name(const std::string& hash, GpuCode code) const {
  std::string name = absl::StrFormat("tp_%s_", as_file_name(fs::path(name_).stem(), 40));
  if (*options_.strip_hash) {
    // Without a hash, the name alone keeps a module's builds apart.
    absl::StrAppendFormat(&name, "%s.b%d%s", as_file_name(type_, 170), *options_.block_dim,
                          target_.probed ? ".probed" : "");
  } else {
    absl::StrAppendFormat(&name, "%s_%s", as_file_name(type_.substr(0, type_.find('<')), 40),
                          hash.substr(0, 16));
  }
  const char* gpu_extension = code == GpuCode::kPtx ? "ptx" : "cubin";
  return absl::StrFormat("%s.sm%s.%s", name, target_.arch.substr(3),
                         target_.simulated ? "so" : gpu_extension);
}

absl::StatusOr<std::string> Recipe::tools() const {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string compiler,
                            target_.simulated ? host_compiler_identity() : nvrtc_identity());
  std::string tools = digest_of({compiler});
  for (const DeviceLibrary& library : libraries_) tools = digest_of({tools, library.version});
  return tools;
}

absl::StatusOr<GpuCode> Recipe::code() const {
  if (target_.simulated) return GpuCode::kCubin;
  TILEPIPE_ASSIGN_OR_RETURN(const bool known, nvrtc_knows(target_.arch));
  return known && options_.cuda_output != CudaOutput::kPtx ? GpuCode::kCubin : GpuCode::kPtx;
}

absl::StatusOr<CacheEntry> Recipe::compile_and_link() const {
  TILEPIPE_ASSIGN_OR_RETURN(const GpuCode wanted, code());
  std::string preludes;
  const auto compile_to = [&](GpuCode form, const std::string& prelude = "") {
    return compile_with_nvrtc({preludes + prelude + "\n" + unit_.text, unit_.headers}, target_.arch,
                              options_, form);
  };
  const auto compile_to_ptx = [&](const std::string& prelude) -> absl::StatusOr<std::string> {
    TILEPIPE_ASSIGN_OR_RETURN(CacheEntry ptx, compile_to(GpuCode::kRelocatablePtx, prelude));
    return std::move(ptx.binary);
  };
  std::vector<LinkInput> inputs;
  std::vector<std::string> names;
  for (const DeviceLibrary& library : libraries_) {
    if (!library.prepare) return bad_argument("the library '%s' has no prepare", library.name);
    TILEPIPE_ASSIGN_OR_RETURN(Linkage linkage,
                              library.prepare({target_.arch, options_, compile_to_ptx}));
    preludes += linkage.prelude + "\n";
    std::ranges::move(linkage.inputs, std::back_inserter(inputs));
    for (const std::string& name : linkage.names) names.push_back(absl::Utf8SafeCEscape(name));
  }
  TILEPIPE_ASSIGN_OR_RETURN(CacheEntry entry,
                            compile_to(inputs.empty() ? wanted : GpuCode::kLtoIr));
  entry.linked = std::move(names);
  if (inputs.empty()) return entry;
  inputs.push_back({LinkInput::Kind::kLtoIr, std::move(entry.binary)});
  TILEPIPE_ASSIGN_OR_RETURN(CacheEntry linked,
                            link_for_gpu(inputs, target_.arch, options_, wanted));
  entry.binary = std::move(linked.binary);
  entry.log += linked.log;
  return entry;
}

absl::StatusOr<CacheEntry> Recipe::compile() const {
  absl::StatusOr<CacheEntry> entry =
      target_.simulated ? compile_for_simulator(unit_, options_) : compile_and_link();
  TILEPIPE_RETURN_IF_ERROR(in_context("compiling " + type_, entry.status()));
  entry->key = key_;
  TILEPIPE_ASSIGN_OR_RETURN(entry->tools, tools());
  return entry;
}

absl::StatusOr<CacheEntry> Recipe::find_or_compile() const {
  TILEPIPE_ASSIGN_OR_RETURN(const Cache cache, Cache::open());
  if (auto entry = cache.find_precompiled(precompiled_file(), key_)) return *std::move(entry);
  const absl::StatusOr<std::string> digest = tools();
  const bool cacheable = digest.ok() && key_covers_all();
  std::string file;
  if (cacheable) {
    TILEPIPE_ASSIGN_OR_RETURN(const GpuCode form, code());
    file = file_name(digest_of({key_, *digest}), form);
    if (auto entry = cache.find(file, key_, *digest)) return *std::move(entry);
  }
  if (cache.config().miss_is_error) {
    return absl::NotFoundError(absl::StrFormat(
        "%s of '%s' is neither cached nor precompiled (no sound %s in the folders [%s]), and a "
        "miss is set to be an error",
        type_, name_, precompiled_file(), absl::StrJoin(cache.config().precompiled, ", ")));
  }
  TILEPIPE_ASSIGN_OR_RETURN(CacheEntry entry, compile());
  if (cacheable) cache.store(file, entry);
  return entry;
}

absl::StatusOr<KernelImage> Recipe::load(CacheEntry entry) const {
  KernelImage image{.name = type_,
                    .origin = {compiled(options_), digest_of({key_, entry.tools}), entry.linked}};
  if (!target_.simulated) {
    image.cubin = std::move(entry.binary);
    return image;
  }
  // A debugger needs a file that stays, and the temporary folder may not allow programs.
  const bool has_own_path = !entry.path.empty() && !*options_.strip_hash && key_covers_all();
  const bool in_place = has_own_path && options_.mode == BuildMode::kDebug;
  absl::StatusOr<SharedLibrary> library = absl::NotFoundError("");
  if (in_place) library = SharedLibrary::open(std::array{entry.path.string()});
  if (!library.ok()) library = open_copy(entry.binary);
  if (!library.ok() && has_own_path) library = SharedLibrary::open(std::array{entry.path.string()});
  TILEPIPE_RETURN_IF_ERROR(in_context("loading " + type_, library.status()));
  image.owner = library->handle();
  TILEPIPE_RETURN_IF_ERROR(library->find("tilepipe_kernel", image.simulated));
  return image;
}

}  // namespace tilepipe::detail
