// Takes the place of nvrtc.cc in a build without the CUDA Toolkit.
#include <tilepipe/runtime/module/compiler.h>

namespace tilepipe::detail {

absl::StatusOr<std::string> nvrtc_identity() {
  return absl::NotFoundError("this tilepipe was built without the CUDA Toolkit");
}

absl::StatusOr<Cubin> compile_with_nvrtc(const TranslationUnit& /*unit*/) {
  return nvrtc_identity().status();
}

}  // namespace tilepipe::detail
