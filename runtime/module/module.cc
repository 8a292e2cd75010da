#include <algorithm>
#include <array>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <tilepipe/runtime/device/shared_library.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/cache.h>
#include <tilepipe/runtime/module/compiler.h>
#include <tilepipe/runtime/module/module.h>
#include <tilepipe/runtime/module/scratch.h>

namespace tilepipe {
namespace {

using detail::digest_of;
using detail::KernelImage;
using detail::TranslationUnit;

const std::string& embedded_digest() {
  static const std::string kDigest = [] {
    std::string digest;
    for (const auto& header : detail::embedded_headers())
      digest = digest_of({digest, header.name, header.text});
    return digest;
  }();
  return kDigest;
}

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

absl::StatusOr<TranslationUnit> unit_for(const std::string& name, std::string_view source,
                                         const std::map<std::string, std::string>& headers,
                                         const std::string& type, bool probed) {
  TILEPIPE_RETURN_IF_ERROR(check_type(type));
  for (const auto& [header, text] : headers) {
    const std::filesystem::path path(header);
    if (path.is_absolute() || !path.has_filename() || std::ranges::count(path, "..") > 0 ||
        path.lexically_normal().string().starts_with("tilepipe/")) {
      return bad_argument(
          "a header is named '%s'; it must be a relative path without '..', outside tilepipe/",
          absl::CEscape(header));
    }
  }
  // A compiler skips a byte-order mark only at the very start.
  if (source.starts_with("\xef\xbb\xbf")) source.remove_prefix(3);
  return TranslationUnit{
      absl::StrFormat("%s#include <tilepipe/runtime/isa/entry.h>\n#line 1 \"%s\"\n%s\n\n"
                      "#line 1 \"the kernel's type\"\nTILEPIPE_EXPORT_KERNEL(%s)\n",
                      probed ? "#define TILEPIPE_PROBE\n" : "", absl::CEscape(name),
                      std::string(source), type),
      headers};
}

absl::Status load_library(const detail::CacheEntry& entry, KernelImage& image) {
  absl::StatusOr<SharedLibrary> library = absl::NotFoundError("");
  if (!entry.path.empty()) library = SharedLibrary::open(std::array{entry.path.string()});
  if (!library.ok()) {
    TILEPIPE_ASSIGN_OR_RETURN(const auto scratch, detail::ScratchFolder::create());
    const std::string path = scratch.path() / "module.so";
    TILEPIPE_RETURN_IF_ERROR(write_file(path, entry.binary));
    library = SharedLibrary::open(std::array{path});
  }
  TILEPIPE_RETURN_IF_ERROR(library.status());
  image.owner = library->handle();
  return library->find("tilepipe_kernel", image.simulated);
}

absl::StatusOr<KernelImage> build(const TranslationUnit& unit, const std::string& key,
                                  const std::string& type, bool simulated) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string compiler, simulated ? detail::host_compiler_identity()
                                                                  : detail::nvrtc_identity());
  const auto compile = [&]() -> absl::StatusOr<std::string> {
    if (simulated) return detail::compile_for_simulator(unit);
    TILEPIPE_ASSIGN_OR_RETURN(Cubin cubin, detail::compile_with_nvrtc(unit));
    return std::move(cubin.bytes);
  };
  TILEPIPE_ASSIGN_OR_RETURN(
      detail::CacheEntry entry,
      detail::find_or_build(digest_of({key, unit.text, compiler, embedded_digest()}),
                            simulated ? ".so" : ".cubin", compile));
  KernelImage image{.name = type};
  if (simulated) {
    TILEPIPE_RETURN_IF_ERROR(load_library(entry, image));
  } else {
    image.cubin = std::move(entry.binary);
  }
  return image;
}

}  // namespace

Module::Module(std::string name, std::string source, std::map<std::string, std::string> headers)
    : name_(std::move(name)),
      source_(std::move(source)),
      headers_(std::move(headers)),
      digest_(digest_of({name_, source_})) {
  for (const auto& [header, text] : headers_) digest_ = digest_of({digest_, header, text});
}

absl::StatusOr<Module> Module::from_file(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(std::string source, read_file(path));
  return Module(path, std::move(source));
}

absl::StatusOr<Kernel> Module::kernel(const DeviceContext& device, const std::string& type) const {
  return Kernel::load(device, digest_ + type, [&]() -> absl::StatusOr<KernelImage> {
    TILEPIPE_ASSIGN_OR_RETURN(const TranslationUnit unit,
                              unit_for(name_, source_, headers_, type, device.info().probed));
    absl::StatusOr<KernelImage> image = build(unit, digest_, type, device.info().simulated);
    TILEPIPE_RETURN_IF_ERROR(in_context("compiling " + type, image.status()));
    return image;
  });
}

absl::StatusOr<Cubin> Module::compile_for_gpu(const std::string& type, bool probed) const {
  TILEPIPE_ASSIGN_OR_RETURN(const TranslationUnit unit,
                            unit_for(name_, source_, headers_, type, probed));
  return detail::compile_with_nvrtc(unit);
}

Toolchain Toolchain::find() {
  Toolchain found{detail::nvrtc_identity(), detail::host_compiler_path(), detail::cache_folder()};
  if (found.nvrtc.ok()) found.nvrtc->resize(found.nvrtc->find(' '));
  return found;
}

}  // namespace tilepipe
