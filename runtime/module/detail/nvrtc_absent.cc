// Takes the place of nvrtc.cc and nvjitlink.cc in a build without the CUDA Toolkit.
#include <tilepipe/runtime/module/detail/compiler.h>

namespace tilepipe::detail {
namespace {

absl::Status absent() {
  return absl::NotFoundError("this tilepipe was built without the CUDA Toolkit");
}

}  // namespace

absl::StatusOr<std::string> nvrtc_version() { return absent(); }
absl::StatusOr<std::string> nvrtc_identity() { return absent(); }
absl::StatusOr<bool> nvrtc_knows(const std::string& /*arch*/) { return absent(); }

absl::StatusOr<CacheEntry> compile_with_nvrtc(const TranslationUnit& /*unit*/,
                                              const std::string& /*arch*/,
                                              const ModuleOptions& /*options*/, GpuCode /*code*/) {
  return absent();
}

absl::StatusOr<CacheEntry> link_for_gpu(std::span<const LinkInput> /*inputs*/,
                                        const std::string& /*arch*/,
                                        const ModuleOptions& /*options*/, GpuCode /*code*/) {
  return absent();
}

}  // namespace tilepipe::detail
