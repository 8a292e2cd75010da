// The text that kernels are compiled from.
//
// Includes are followed here, and not by the compilers, so that both find the same files and the
// cache's key covers exactly what they are given.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

namespace tilepipe::detail {

struct EmbeddedHeader {
  const char* name;  // As it is included.
  const char* text;
};

// The device headers, as they were when the library was built.
std::span<const EmbeddedHeader> embedded_headers();

// A module's own text. Each piece starts with a `#line` that names it, and includes the others by
// their keys in `headers`.
struct Sources {
  std::string text;
  std::map<std::string, std::string> headers;
  std::string digest;

  // Headers that are included by an absolute path are read from the disk.
  static absl::StatusOr<Sources> of_text(const std::string& name, const std::string& source,
                                         const std::map<std::string, std::string>& headers);
  // So are those that a file includes with quotes.
  static absl::StatusOr<Sources> of_file(const std::string& path);
};

// Texts by name. Each is followed by a zero byte.
using HeaderViews = std::map<std::string, std::string_view>;

// Adds the embedded headers that `text` can include, however deeply.
void add_embedded_headers(std::string_view text, HeaderViews& headers);

}  // namespace tilepipe::detail
