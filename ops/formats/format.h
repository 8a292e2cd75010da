// `Format`: how a matrix is stored, described by its properties.
//
//   const Format weights = Format::microscaled(MicroFormat::kNvFp4);
//   if (weights.tensor_scale) ...
//   std::puts(name_of(weights).c_str());  // "nvfp4"
#pragma once

#include <array>
#include <optional>
#include <string>

#include <tilepipe/ops/formats/fp8/quantize.h>
#include <tilepipe/ops/formats/microscaled/tensor.h>

namespace tilepipe {

struct Format {
  DType element = DType::kBf16;
  std::optional<DType> scale = {};  // The type of the block scales, if there are any.
  Coord scale_block = {};           // The rows and columns that share one.
  bool tensor_scale = false;        // Whether one f32 scales the whole matrix as well.
  bool two_of_four = false;         // Whether only half of each group is stored, with metadata.

  static constexpr Format plain(DType type) { return {type}; }
  static constexpr Format sparse(DType type) { return {.element = type, .two_of_four = true}; }
  static constexpr Format fp8(Fp8Block block) {
    return {DType::kE4m3, DType::kF32, {block == Fp8Block::k1x128 ? 1 : 128, 128}};
  }
  static constexpr Format microscaled(MicroFormat format) {
    const MicroProperties of = properties_of(format);
    return {of.element, of.scale, {1, of.block}, of.tensor_scale};
  }

  constexpr bool is_plain() const { return !scale && !two_of_four; }
  constexpr bool is_block_fp8() const { return scale == DType::kF32; }
  constexpr bool is_microscaled() const { return scale && !is_block_fp8(); }

  // How many elements each stored value holds, and that value's type.
  constexpr int packing() const { return element == DType::kE2m1 ? 2 : 1; }
  constexpr DType stored_type() const { return packing() == 1 ? element : DType::kU8; }

  // The names that the functions for one kind of format use.
  constexpr Fp8Block fp8_block() const {
    return scale_block.row > 1 ? Fp8Block::k128x128 : Fp8Block::k1x128;
  }
  constexpr std::optional<MicroFormat> micro_format() const {
    for (const MicroFormat format : kMicroFormats) {
      if (*this == microscaled(format)) return format;
    }
    return std::nullopt;
  }

  friend constexpr bool operator==(const Format&, const Format&) = default;
};

struct NamedFormat {
  const char* name;
  Format format;  // Plain and sparse matrices may have other elements.
};

// Every kind of format. The C interface numbers them by their places here, so only append.
inline constexpr std::array kFormats{NamedFormat{"plain", Format::plain(DType::kBf16)},
                                     NamedFormat{"fp8-1x128", Format::fp8(Fp8Block::k1x128)},
                                     NamedFormat{"fp8-128x128", Format::fp8(Fp8Block::k128x128)},
                                     NamedFormat{"mxfp8", Format::microscaled(MicroFormat::kMxFp8)},
                                     NamedFormat{"mxfp4", Format::microscaled(MicroFormat::kMxFp4)},
                                     NamedFormat{"nvfp4", Format::microscaled(MicroFormat::kNvFp4)},
                                     NamedFormat{"sparse", Format::sparse(DType::kBf16)}};

// "bf16", "fp8-block", "nvfp4" or "sparse f16". Both blocks of FP8 have one name.
std::string name_of(Format format);

// The format of weights with that name: "fp8-block" has blocks of 128x128, and "sparse" is bf16.
std::optional<Format> format_named(const std::string& name);
// Those names, for a message: "bf16, f16, ... or sparse".
std::string format_names();

}  // namespace tilepipe
