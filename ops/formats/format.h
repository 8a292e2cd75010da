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
  // Blocks of scales, in which 0 is a whole dimension.
  static constexpr Coord kEachRow{1, 0};
  static constexpr Coord kWholeMatrix{0, 0};

  DType element = DType::kBf16;
  std::optional<DType> scale = {};  // The type of the block scales, if there are any.
  Coord scale_block = {};           // The rows and columns that share one.
  bool tensor_scale = false;        // Whether one f32 scales the whole matrix as well.
  bool two_of_four = false;         // Whether only half of each group is stored, with metadata.
  bool zero_points = false;         // Whether each scale has an i8 to take from its values first.

  static constexpr Format plain(DType type) { return {type}; }
  static constexpr Format sparse(DType type) { return {.element = type, .two_of_four = true}; }
  static constexpr Format fp8(Fp8Block block) {
    return {DType::kE4m3, DType::kF32, {block == Fp8Block::k1x128 ? 1 : 128, 128}};
  }
  static constexpr Format microscaled(MicroFormat format) {
    const MicroProperties of = properties_of(format);
    return {of.element, of.scale, {1, of.block}, of.tensor_scale};
  }
  // Of INT4, int8 or FP8 with float scales: affine/tensor.h.
  static constexpr Format affine(DType element, Coord block, DType scale = DType::kF32,
                                 bool zero_points = false) {
    return {.element = element, .scale = scale, .scale_block = block, .zero_points = zero_points};
  }

  constexpr bool is_plain() const { return !scale && !two_of_four; }
  constexpr bool is_block_fp8() const {
    return *this == fp8(Fp8Block::k1x128) || *this == fp8(Fp8Block::k128x128);
  }
  constexpr bool is_microscaled() const { return scale == DType::kUe8m0 || scale == DType::kUe4m3; }
  constexpr bool is_affine() const { return scale && !is_microscaled() && !is_block_fp8(); }

  // Whether a product multiplies the values as they are, and its sums by the scales.
  constexpr bool has_outer_scales() const {
    return scale == DType::kF32 && (scale_block == kEachRow || scale_block == kWholeMatrix) &&
           !zero_points && packing() == 1;
  }
  // Whether a product with 16-bit tokens takes these blocks of affine or block-scaled weights.
  constexpr bool has_kernel_blocks() const {
    const auto [rows, cols] = scale_block;
    return has_outer_scales() || is_block_fp8() ||
           (rows == 1 && (cols == 16 || cols == 32 || cols == 64 || cols % 128 == 0));
  }
  // Whether a quantiser can be given the one scale that it would find for the whole matrix.
  constexpr bool has_one_scale() const {
    return tensor_scale || (is_affine() && scale_block == kWholeMatrix);
  }

  // How many elements each stored value holds, and that value's type.
  constexpr int packing() const { return element == DType::kE2m1 || element == DType::kI4 ? 2 : 1; }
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

// Plain and sparse matrices may have other elements. Affine ones may have other groups, types of
// scales and zero points.
struct NamedFormat {
  const char* name;
  Format format;
};

// Every kind of format. The C interface numbers them by their places here, so only append.
inline constexpr std::array kFormats{
    NamedFormat{"plain", Format::plain(DType::kBf16)},
    NamedFormat{"fp8-1x128", Format::fp8(Fp8Block::k1x128)},
    NamedFormat{"fp8-128x128", Format::fp8(Fp8Block::k128x128)},
    NamedFormat{"mxfp8", Format::microscaled(MicroFormat::kMxFp8)},
    NamedFormat{"mxfp4", Format::microscaled(MicroFormat::kMxFp4)},
    NamedFormat{"nvfp4", Format::microscaled(MicroFormat::kNvFp4)},
    NamedFormat{"sparse", Format::sparse(DType::kBf16)},
    NamedFormat{"fp8-row", Format::affine(DType::kE4m3, Format::kEachRow)},
    NamedFormat{"fp8-tensor", Format::affine(DType::kE4m3, Format::kWholeMatrix)},
    NamedFormat{"fp8-group", Format::affine(DType::kE4m3, {1, 128}, DType::kBf16)},
    NamedFormat{"int8-row", Format::affine(DType::kI8, Format::kEachRow)},
    NamedFormat{"int8-tensor", Format::affine(DType::kI8, Format::kWholeMatrix)},
    NamedFormat{"int8-group", Format::affine(DType::kI8, {1, 128}, DType::kBf16)},
    NamedFormat{"int4-row", Format::affine(DType::kI4, Format::kEachRow)},
    NamedFormat{"int4-group", Format::affine(DType::kI4, {1, 128}, DType::kBf16)}};

// "bf16", "fp8-block", "nvfp4", "sparse f16", "fp8-row" or "int4-group64 with zero points". Both
// blocks of FP8 have one name.
std::string name_of(Format format);

// With the block of FP8: "fp8-block 1x128".
std::string full_name_of(Format format);

// The format of weights with that name: "fp8-block" has blocks of 128x128, "sparse" is bf16, and
// "int4-group" has groups of 128 unless a number follows it. "-asym" after an integer format
// gives it zero points.
std::optional<Format> format_named(const std::string& name);
// Those names, for a message: "bf16, f16, ... or sparse".
std::string format_names();

}  // namespace tilepipe
