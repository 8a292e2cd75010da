// The two run-time compilers. Not part of the public interface.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/module/module.h>

namespace tilepipe::detail {

struct EmbeddedHeader {
  const char* name;  // As it is included.
  const char* text;
};

// The device headers, as they were when the library was built.
std::span<const EmbeddedHeader> embedded_headers();

// All that one kernel is compiled from, beside those.
struct TranslationUnit {
  std::string text;
  const std::map<std::string, std::string>& headers;
};

// Each identity changes whenever the same source could compile to something else.
absl::StatusOr<std::string> nvrtc_identity();
absl::StatusOr<Cubin> compile_with_nvrtc(const TranslationUnit& unit);

absl::StatusOr<std::string> host_compiler_path();
absl::StatusOr<std::string> host_compiler_identity();
// The bytes of a shared library.
absl::StatusOr<std::string> compile_for_simulator(const TranslationUnit& unit);

}  // namespace tilepipe::detail
