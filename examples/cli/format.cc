#include "format.h"

#include <absl/strings/escaping.h>

#include <tilepipe/ops/sparse/format.h>

namespace tilepipe::cli {
namespace {

using Kind = Format::Kind;

constexpr Format kBf16 = Format::plain(DType::kBf16);
constexpr Format kF16 = Format::plain(DType::kF16);

Format format_of_b(Format stored, std::optional<Format> asked) {
  if (asked && asked->kind != Kind::kSparse) return *asked;
  if (!asked && stored.kind != Kind::kSparse)
    return stored.kind == Kind::kPlain && stored != kF16 ? kBf16 : stored;
  if (stored.element == DType::kF32) return Format::sparse(DType::kTf32);
  return Format::sparse(get_group_config(stored.element).ok() ? stored.element : DType::kBf16);
}

// Both FP8, or both 8-bit integers.
bool are_alike_bytes(DType a, DType b) {
  return size_of(a) == 1 && size_of(b) == 1 && get_group_config(a).ok() &&
         is_float(a) == is_float(b);
}

Format usual_format_of_a(Format stored, Format b) {
  if (b.kind == Kind::kMicro) return stored.kind == Kind::kMicro ? stored : kBf16;
  if (b.kind != Kind::kSparse) return b;
  if (size_of(b.element) > 1) return Format::plain(b.element);
  if (stored.kind == Kind::kPlain && are_alike_bytes(stored.element, b.element)) return stored;
  return stored == kF16 ? kF16 : kBf16;
}

bool has_kernel(FormatPair pair) {
  const auto [a, b] = pair;
  if (b.kind == Kind::kMicro) return a.kind == Kind::kMicro || a == kBf16;
  if (b.kind != Kind::kSparse) return a == b;
  return a.kind == Kind::kPlain &&
         (a.element == b.element || are_alike_bytes(a.element, b.element));
}

}  // namespace

std::string name_of(Format format) {
  switch (format.kind) {
    case Kind::kPlain: return name_of(format.element);
    case Kind::kFp8Block: return "fp8-block";
    case Kind::kMicro: return name_of(format.micro);
    default: return "sparse " + name_of(format.element);
  }
}

std::optional<Format> format_named(const std::string& name) {
  if (name == "sparse") return Format::sparse(DType::kBf16);
  if (const auto micro = micro_format_named(name); micro.ok()) return Format::microscaled(*micro);
  for (const Format format : {kBf16, kF16, Format::plain(DType::kTf32), Format::fp8_block()}) {
    if (name == name_of(format)) return format;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Format>> parse_format(const char* flag, const std::string& text) {
  const std::optional<Format> format = format_named(text);
  if (format || text.empty()) return format;
  return bad_argument("%s is '%s'; it must be %s", flag, absl::CEscape(text), kFormatNames);
}

absl::StatusOr<FormatPair> choose_formats(FormatPair stored, std::optional<Format> both,
                                          std::optional<Format> of_a) {
  if (of_a && of_a->kind == Kind::kSparse)
    return bad_argument("--a-format is sparse, which applies to B alone; use --format sparse");
  Format b = format_of_b(stored.b, both);
  const bool sparse = b.kind == Kind::kSparse;
  const Format a = of_a.value_or(both && !sparse ? b : usual_format_of_a(stored.a, b));
  // Either 16-bit float holds every 8-bit value exactly.
  if (sparse && size_of(b.element) == 1 && (a == kBf16 || a == kF16)) b.element = a.element;
  if (has_kernel({a, b})) return FormatPair{a, b};
  return bad_argument(
      "--a-format is %s and B is %s; no kernel multiplies those two, so A must be %s", name_of(a),
      name_of(b),
      b.kind == Kind::kMicro ? "bf16, mxfp8, mxfp4 or nvfp4"
                             : name_of(usual_format_of_a(stored.a, b)));
}

}  // namespace tilepipe::cli
