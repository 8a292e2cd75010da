// Microscaled weights in a stage, and how a warpgroup unpacks them into the bf16 operand of an MMA.
// Each form gives `UnpackingMma` its payload and `unpack`.
//
//   using Weights = StoredWeights<MicroFormat::kMxFp4, 128>;
//   using Pipe = InputTilePipeline<Weights::PayloadWith<TokenTile>, 4>;
//
// An element times its scale has at most 6 significant bits, so within bf16's range this is exact.
#pragma once

#include <tilepipe/pipeline/load/micro_matrix.h>
#include <tilepipe/pipeline/payload.h>
#include <tilepipe/pipeline/register_tile.h>
#include <tilepipe/pipeline/sm90/detail/packing.h>

namespace tilepipe {

// The columns of a stage, and of one unpacked operand.
inline constexpr int kWeightStageCols = 128;
inline constexpr int kUnpackedCols = 64;
using UnpackedWeights = RegisterTile<bf16, kUnpackedCols>;

constexpr Layout stored_values_layout(MicroFormat format, int rows) {
  const int bytes = kWeightStageCols / elements_per_byte(format);
  return k_major(1, rows, bytes, bytes);
}

// Values as checkpoints store them, and interleaved scales.
template <MicroFormat Format, int Rows> struct StoredWeights {
  static constexpr MicroFormat kFormat = Format;
  static constexpr int kRows = Rows;
  static constexpr Layout kValues = stored_values_layout(Format, Rows);
  static constexpr Layout kScales = scale_factor_layout(Rows, kWeightStageCols / block_of(Format));
  using Values = SMemTile<u8, kValues>;
  using Scales = SMemTile<u8, kScales>;
  template <class Tokens> using PayloadWith = Payload<Tokens, Values, Scales>;

  // This warp's 16 rows from `row`, and the 64 columns from `col`.
  template <class Stage>
  TILEPIPE_DEVICE static void unpack(UnpackedWeights& out, const Stage& stage, int row, int col,
                                     Site site) {
    constexpr int kPerByte = elements_per_byte(Format);
    constexpr int kPieceCols = 16 * kPerByte;  // The swizzle moves pieces of 16 bytes.
    const Coord first = UnpackedWeights::coord(0);
    const auto values = stage.template tile<1>(0, site);
    const auto scales = stage.template tile<2>(0, site)(row + first.row, 0, site);
    u32 scale[2] = {};
    TILEPIPE_UNROLL
    for (int pair = 0; pair < UnpackedWeights::kPairs; ++pair) {
      const int half = AccumulatorMap::half_of(2 * pair);
      const int lower = half * 8;
      const int k = col + AccumulatorMap::col_of(2 * pair);
      if (k % block_of(Format) == 0) {
        scale[half] =
            scale_of((scales + offset_in<kScales>(lower, k / block_of(Format))).load(site));
      }
      const auto piece = values(row + first.row, k / kPieceCols * 16, site) + first.col / kPerByte;
      const auto codes = piece + (offset_in<kValues>(lower, 0) + k % kPieceCols / kPerByte);
      out.registers[{pair, site}] = isa::mul_bf16x2(pair_at(codes, site), scale[half]);
    }
  }

 private:
  TILEPIPE_DEVICE static u32 scale_of(u8 code) {
    float scale = widen_scale<Format>(code);
    if constexpr (detail::has_mantissa_scales(Format))
      scale = isa::mul_rn(scale, 0x1p126F / detail::kNvFp4Shortfall);
    return isa::both_halves(bit_cast<u32>(scale), 1);
  }

  TILEPIPE_DEVICE static u32 pair_at(SharedPtr<const u8> codes, Site site) {
    if constexpr (element_type_of(Format) == DType::kE4m3) {
      // Through f16, which keeps NaN.
      const Vector<f16, 2> pair = isa::cvt<f16>(codes.as<e4m3>().load<2>(site));
      return isa::prmt(bit_cast<u32>(isa::cvt<float>(pair[0])),
                       bit_cast<u32>(isa::cvt<float>(pair[1])), 0x7632);
    } else {
      // One product parts the nibbles, and another copies their signs to the top.
      const u32 parted = u32{codes.load(site)} * 0x40040 & 0x03c003c0;
      const u32 pair = parted * 0x41 & detail::kFp4InBf16;
      constexpr u32 kTwoTo126 = 0x7e807e80;
      return detail::has_mantissa_scales(Format) ? pair : isa::mul_bf16x2(pair, kTwoTo126);
    }
  }
};

constexpr Layout packed_weights_layout(MicroFormat format, int rows) {
  using detail::Packing;
  const int blocks = rows / Packing::kRows * (kWeightStageCols / Packing::kCols);
  return Layout::row_major(blocks * Packing{format}.lines(), Packing::kLineBytes);
}

// The blocks of packing.h, at half the instructions.
template <MicroFormat Format, int Rows> struct PackedWeights {
  static_assert(element_type_of(Format) == DType::kE2m1, "Only 4-bit weights are packed.");
  static constexpr MicroFormat kFormat = Format;
  static constexpr int kRows = Rows;
  static constexpr Layout kBlocks = packed_weights_layout(Format, Rows);
  using Blocks = SMemTile<u8, kBlocks>;
  template <class Tokens> using PayloadWith = Payload<Tokens, Blocks>;

  template <class Stage>
  TILEPIPE_DEVICE static void unpack(UnpackedWeights& out, const Stage& stage, int row, int col,
                                     Site site) {
    using detail::Packing;
    constexpr Packing kPacking{Format};
    constexpr int kWords = kPacking.scale_words();
    const int thread = (row & (Packing::kRows - 1)) * 2 + isa::lane_index();
    const int index =
        (Rows > Packing::kRows ? row / Packing::kRows * (kWeightStageCols / Packing::kCols) : 0) +
        col / Packing::kCols;
    const auto block =
        (stage.template tile<1>(0, site).ptr + index * kPacking.bytes()).template as<u32>();
    const Vector<u32, 4> words = (block + 4 * thread).template load<4>(site);
    const Vector<u32, kWords> scales =
        (block + (Packing::kValueBytes / 4 + (thread >> 2) * kWords)).template load<kWords>(site);
    TILEPIPE_UNROLL
    for (int pair = 0; pair < UnpackedWeights::kPairs; ++pair) {
      const int which = AccumulatorMap::col_of(2 * pair) / block_of(Format);
      const u32 both_rows = kPacking.scale_pair(scales[which / 2], which % 2);
      out.registers[{pair, site}] =
          isa::mul_bf16x2(Packing::pair(words[pair / 4], pair % 4),
                          isa::both_halves(both_rows, AccumulatorMap::half_of(2 * pair)));
    }
  }
};

}  // namespace tilepipe
