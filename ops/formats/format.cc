#include <vector>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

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

bool has_groups(Format format) {
  return format.is_affine() && format.scale_block.row == 1 && format.scale_block.col > 0;
}

std::string affine_kind(Format format) {
  const auto [rows, cols] = format.scale_block;
  const std::string element = format.element == DType::kE4m3 ? "fp8"
                              : format.element == DType::kI8 ? "int8"
                              : format.element == DType::kI4 ? "int4"
                                                             : name_of(format.element);
  return element + (has_groups(format)                       ? "-group"
                    : format.scale_block == Format::kEachRow ? "-row"
                    : format.scale_block == Format::kWholeMatrix
                        ? "-tensor"
                        : absl::StrCat("-", rows, "x", cols));
}

std::string short_name(Format format) {
  return format.two_of_four ? "sparse" : format.is_affine() ? affine_kind(format) : name_of(format);
}

std::optional<Format> symmetric_format_named(const std::string& name) {
  for (Format format : formats_with_names()) {
    if (name == short_name(format)) return format;
    absl::string_view rest = name;
    if (has_groups(format) && absl::ConsumePrefix(&rest, short_name(format)) &&
        absl::SimpleAtoi(rest, &format.scale_block.col) && format.scale_block.col > 0 &&
        name == name_of(format))
      return format;
  }
  return std::nullopt;
}

}  // namespace

std::string name_of(Format format) {
  if (format.is_block_fp8()) return "fp8-block";
  if (!format.scale) return (format.two_of_four ? "sparse " : "") + name_of(format.element);
  if (format.is_affine() && size_of(format.element) == 1) {
    return absl::StrCat(affine_kind(format),
                        has_groups(format) ? std::to_string(format.scale_block.col) : "",
                        format.zero_points ? " with zero points" : "");
  }
  for (const NamedFormat& known : kFormats) {
    if (known.format == format) return known.name;
  }
  return name_of(format.element) + " with scales of " + name_of(*format.scale);
}

std::string full_name_of(Format format) {
  return name_of(format) + (format.is_block_fp8() ? " " + name_of(format.fp8_block()) : "");
}

std::optional<Format> format_named(const std::string& name) {
  const bool asymmetric = name.starts_with("int") && name.ends_with("-asym");
  std::optional<Format> format =
      symmetric_format_named(asymmetric ? name.substr(0, name.rfind('-')) : name);
  if (format) format->zero_points = asymmetric;
  return format;
}

std::string format_names() {
  std::vector<std::string> names;
  for (const Format& format : formats_with_names()) names.push_back(short_name(format));
  return absl::StrJoin(names.begin(), names.end() - 1, ", ") + " or " + names.back();
}

}  // namespace tilepipe
