#include <vector>

#include <absl/strings/str_join.h>

#include <tilepipe/ops/formats/format.h>

namespace tilepipe {
namespace {

std::vector<Format> formats_with_names() {
  std::vector formats{Format::plain(DType::kBf16), Format::plain(DType::kF16),
                      Format::plain(DType::kTf32)};
  for (const auto& [name, format] : kFormats) {
    if (!format.is_plain() && format != Format::fp8(Fp8Block::k1x128)) formats.push_back(format);
  }
  return formats;
}

std::string short_name(Format format) { return format.two_of_four ? "sparse" : name_of(format); }

}  // namespace

std::string name_of(Format format) {
  if (format.is_block_fp8()) return "fp8-block";
  if (!format.scale) return (format.two_of_four ? "sparse " : "") + name_of(format.element);
  for (const NamedFormat& known : kFormats) {
    if (known.format == format) return known.name;
  }
  return name_of(format.element) + " with scales of " + name_of(*format.scale);
}

std::optional<Format> format_named(const std::string& name) {
  for (const Format& format : formats_with_names()) {
    if (name == short_name(format)) return format;
  }
  return std::nullopt;
}

std::string format_names() {
  std::vector<std::string> names;
  for (const Format& format : formats_with_names()) names.push_back(short_name(format));
  return absl::StrJoin(names.begin(), names.end() - 1, ", ") + " or " + names.back();
}

}  // namespace tilepipe
