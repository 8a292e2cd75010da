// The microscaled formats: narrow floats with a one-byte scale for each few neighbours along K.
//
//   static_assert(block_of(MicroFormat::kNvFp4) == 16);
//   // Padded to 256 x 8.
//   constexpr Layout kScales = scale_layout(ScaleLayout::kInterleaved, 200, 6);
//   int byte = kScales(row, block);
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/tile_layouts.h>

namespace tilepipe {

enum class MicroFormat : u8 {
  kMxFp8,  // x = e4m3 * ue8m0, in blocks of 32.
  kMxFp4,  // x = e2m1 * ue8m0, in blocks of 32.
  kNvFp4,  // x = e2m1 * ue4m3 * the tensor's f32 scale, in blocks of 16.
};

// How an MX block's exponent follows from its largest magnitude.
enum class ScaleRule : u8 {
  kFloor,    // OCP's: the largest elements may clamp.
  kRoundUp,  // cuBLAS's: nothing clamps.
};

// How a matrix's scales lie in global memory.
enum class ScaleLayout : u8 {
  kRowMajor,     // As checkpoints store them.
  kInterleaved,  // Atoms of 128 rows by 4 scales, as Blackwell's tensor cores read them.
};

// The atom of `ScaleLayout::kInterleaved`.
inline constexpr int kScaleAtomRows = 128;
inline constexpr int kScaleAtomCols = 4;
inline constexpr int kScaleAtomBytes = kScaleAtomRows * kScaleAtomCols;

// All that tells the formats apart. Code asks for these, and does not compare formats.
struct MicroProperties {
  DType element;
  DType scale;
  int block;          // Elements that share a scale.
  bool tensor_scale;  // Whether one f32 scales the whole tensor as well.
};

// The one table of the formats.
constexpr MicroProperties properties_of(MicroFormat format) {
  switch (format) {
    case MicroFormat::kMxFp8: return {DType::kE4m3, DType::kUe8m0, 32, false};
    case MicroFormat::kNvFp4: return {DType::kE2m1, DType::kUe4m3, 16, true};
    default: return {DType::kE2m1, DType::kUe8m0, 32, false};
  }
}

// Each gives one of those properties.
constexpr int block_of(MicroFormat format) { return properties_of(format).block; }
constexpr DType element_type_of(MicroFormat format) { return properties_of(format).element; }
constexpr DType scale_type_of(MicroFormat format) { return properties_of(format).scale; }
constexpr bool has_tensor_scale(MicroFormat format) { return properties_of(format).tensor_scale; }
// As they are stored: 2 of fp4, or 1.
constexpr int elements_per_byte(MicroFormat format) {
  return element_type_of(format) == DType::kE2m1 ? 2 : 1;
}

// From (row, block) to the byte of one matrix's scales. The interleaved one covers its padding.
constexpr Layout scale_layout(ScaleLayout layout, int rows, int blocks) {
  if (layout == ScaleLayout::kRowMajor) return Layout::row_major(rows, blocks);
  return scale_factor_layout(round_up(rows, kScaleAtomRows), round_up(blocks, kScaleAtomCols));
}

// Interleaved scales are held as a matrix of bytes with a row for each 128 rows of the tensor. This
// is where a scale lies in that matrix.
constexpr Coord interleaved_position(int row, int block) {
  constexpr Layout kAtom = scale_factor_layout(kScaleAtomRows, kScaleAtomCols);
  const auto r = static_cast<u32>(row);
  const auto b = static_cast<u32>(block);
  return {static_cast<int>(r / kScaleAtomRows),
          static_cast<int>(b / kScaleAtomCols) * kScaleAtomBytes +
              offset_in<kAtom>(static_cast<int>(r % kScaleAtomRows),
                               static_cast<int>(b % kScaleAtomCols))};
}

}  // namespace tilepipe
