// The formats that the command converts to and multiplies.
#pragma once

#include <optional>
#include <string>

#include <tilepipe/ops/microscaled/tensor.h>

namespace tilepipe::cli {

struct Format {
  enum class Kind : u8 { kPlain, kFp8Block, kMicro, kSparse };

  Kind kind = Kind::kPlain;
  DType element = DType::kBf16;             // Of a plain or a sparse matrix.
  MicroFormat micro = MicroFormat::kMxFp8;  // Of a microscaled one.

  static constexpr Format plain(DType type) { return {Kind::kPlain, type}; }
  static constexpr Format fp8_block() { return {Kind::kFp8Block}; }
  static constexpr Format microscaled(MicroFormat format) {
    return {Kind::kMicro, DType::kBf16, format};
  }
  static constexpr Format sparse(DType type) { return {Kind::kSparse, type}; }

  friend constexpr bool operator==(Format, Format) = default;
};

inline constexpr const char* kFormatNames =
    "bf16, f16, tf32, fp8-block, mxfp8, mxfp4, nvfp4 or sparse";

// "bf16", "fp8-block", "nvfp4", "sparse f16"
std::string name_of(Format format);
// One of `kFormatNames`. "sparse" is of bf16 until the matrix says otherwise.
std::optional<Format> format_named(const std::string& name);
// None for a flag that was not given.
absl::StatusOr<std::optional<Format>> parse_format(const char* flag, const std::string& text);

struct FormatPair {
  Format a;
  Format b;
};

// What to multiply in, from how the operands are stored and from --format and --a-format.
absl::StatusOr<FormatPair> choose_formats(FormatPair stored, std::optional<Format> both,
                                          std::optional<Format> of_a);

}  // namespace tilepipe::cli
