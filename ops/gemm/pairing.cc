#include <absl/strings/str_join.h>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/gemm/detail/problem.h>
#include <tilepipe/ops/gemm/pairing.h>

namespace tilepipe {
namespace {

constexpr Format kBf16 = Format::plain(DType::kBf16);
constexpr Format kF16 = Format::plain(DType::kF16);

// Tokens have a scale for each row.
Format for_tokens(Format format) {
  return format.is_block_fp8() ? Format::fp8(Fp8Block::k1x128) : format;
}

Format format_of_b(Format stored, std::optional<Format> asked) {
  if (asked && !asked->two_of_four)
    return asked->is_block_fp8() && stored.is_block_fp8() ? stored : *asked;
  if (!asked && !stored.two_of_four) return stored.is_plain() && stored != kF16 ? kBf16 : stored;
  if (stored.element == DType::kF32) return Format::sparse(DType::kTf32);
  const bool keeps_type = !stored.scale && get_group_config(stored.element).ok();
  return Format::sparse(keeps_type ? stored.element : DType::kBf16);
}

}  // namespace

bool can_multiply(Format a, Format b, const std::string& arch) {
  return detail::family_for(a, b, arch.empty() ? arch : detail::target_of(arch).value_or(arch)) !=
         nullptr;
}

Format usual_format_of_a(Format stored, Format b) {
  if (b.is_microscaled()) return stored.is_microscaled() ? stored : kBf16;
  if (b.is_affine())
    return stored == kF16 || (stored.scale && can_multiply(stored, b)) ? stored : kBf16;
  if (!b.two_of_four) return for_tokens(b);
  if (size_of(b.element) > 1) return Format::plain(b.element);
  return can_multiply(stored, b) || stored == kF16 ? stored : kBf16;
}

absl::StatusOr<FormatPair> choose_formats(FormatPair stored, std::optional<Format> both,
                                          std::optional<Format> of_a) {
  Format b = format_of_b(stored.b, both);
  const Format usual = usual_format_of_a(stored.a, b);
  const Format a = for_tokens(of_a.value_or(both && can_multiply(for_tokens(b), b) ? b : usual));
  // Either 16-bit float holds every 8-bit value exactly.
  if (b.two_of_four && size_of(b.element) == 1 && (a == kBf16 || a == kF16)) b.element = a.element;
  if (can_multiply(a, b)) return FormatPair{a, b};

  std::vector names{name_of(b.is_microscaled() || b.is_affine() ? kBf16 : usual)};
  if (b.is_block_fp8()) names.emplace_back("bf16");
  if (b.is_block_fp8() || b.is_affine()) names.emplace_back("f16");
  for (const auto& [name, format] : kFormats) {
    if (format.scale && !format.is_block_fp8() && can_multiply(format, b)) names.emplace_back(name);
  }
  const std::string others = absl::StrJoin(names.begin(), names.end() - 1, ", ");
  return bad_argument("A is %s and B is %s; no kernel multiplies those two, so A must be %s",
                      name_of(a), name_of(b),
                      others.empty() ? names[0] : others + " or " + names.back());
}

}  // namespace tilepipe
