// Microscaled weights in a stage, and how a warpgroup unpacks them into the bf16 operand of an MMA.
// Each form gives `UnpackingMma` its payload, and a `Reader` for each thread.
//
//   using Weights = StoredWeights<MicroFormat::kMxFp4, 128>;
//   using Pipe = InputTilePipeline<Weights::PayloadWith<TokenTile>, 4>;
//
// An element times its scale has at most 6 significant bits, so within bf16's range this is exact.
#pragma once

#include <tilepipe/pipeline/load/micro_matrix.h>
#include <tilepipe/pipeline/payload.h>
#include <tilepipe/pipeline/registers/register_tile.h>
#include <tilepipe/pipeline/sm90/detail/packing.h>

namespace tilepipe {

// The columns of a stage, and of one unpacked operand.
inline constexpr int kWeightStageCols = 128;
inline constexpr int kUnpackedCols = 64;
using UnpackedWeights = RegisterTile<bf16, kUnpackedCols>;

namespace detail {

// Of two values that fit, as every FP8 one does.
TILEPIPE_DEVICE u32 to_bf16_pair(Vector<f16, 2> pair) {
  return isa::prmt(bit_cast<u32>(isa::cvt<float>(pair[0])), bit_cast<u32>(isa::cvt<float>(pair[1])),
                   0x7632);
}

}  // namespace detail

// The bytes of `rows` rows of a stage's values.
constexpr Layout stored_values_layout(MicroFormat format, int rows) {
  const int bytes = kWeightStageCols / elements_per_byte(format);
  return k_major(1, rows, bytes, bytes);
}

// Interleaved scales come in whole atoms, of which a tile of 64 rows uses half.
constexpr Layout stored_scales_layout(MicroFormat format, int rows) {
  return scale_factor_layout(round_up(rows, kScaleAtomRows), kWeightStageCols / block_of(format));
}

// Values as checkpoints store them, and scales in any layout that keeps each four of a row in one
// word. The scales' tile may cover more than the stage: it is then the part of the matrix, cut into
// such tiles, that the stage lies in.
template <MicroFormat Format, int Rows, Layout ScalesLayout = stored_scales_layout(Format, Rows)>
struct StoredWeights {
  static constexpr MicroFormat kFormat = Format;
  static constexpr int kRows = Rows;
  static constexpr Layout kValues = stored_values_layout(Format, Rows);
  static constexpr Layout kScales = ScalesLayout;
  using Values = SMemTile<u8, kValues>;
  using Scales = SMemTile<u8, kScales>;
  template <class Tokens> using PayloadWith = Payload<Tokens, Values, Scales>;

  // Of this warp's 16 rows from `row`, in stages that start at `first_row` of the matrix.
  class Reader;

  // The 64 columns from `col`, for a tile of scales that covers only the stage.
  template <class Stage>
  TILEPIPE_DEVICE static void unpack(UnpackedWeights& out, const Stage& stage, int row, int col,
                                     Site site) {
    Reader(row, 0).unpack(out, stage, 0, col, site);
  }
};

template <MicroFormat Format, int Rows, Layout ScalesLayout>
class StoredWeights<Format, Rows, ScalesLayout>::Reader {
 public:
  Reader() = default;
  TILEPIPE_DEVICE Reader(int row, int first_row) {
    const Coord mine = UnpackedWeights::coord(0) + Coord{row, 0};
    constexpr Swizzle kSwizzle = kValues.swizzle;
    // A tile starts a period of its swizzle, so these are the same in every stage.
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieces; ++i)
      pieces_[i] = kSwizzle(offset_in<kValues>(mine.row, 16 * i + (kFourBits ? 0 : mine.col)));
    scales_[0] = offset_in<kScales>(mine.row + (first_row & (Scales::kRows - Rows)), 0);
    masks_[0] = 0x4400 + 0x1111 * static_cast<u32>(mine.col / 2);
    // The shuffle hides that this is a constant, by which ptxas would select in two instructions.
    if constexpr (kFourBits) masks_[1] = isa::shfl(0x01dc01dcU, 0);
    // Without the pins, the compiler works all these out again for each stage.
    isa::pin(pieces_);
    isa::pin(scales_);
    if constexpr (kFourBits) isa::pin(masks_);
  }

  // The 64 columns from `col` of the stage that starts at `first_col` of the matrix.
  template <class Stage>
  TILEPIPE_DEVICE void unpack(UnpackedWeights& out, const Stage& stage, int first_col, int col,
                              Site site) const {
    const int skipped =
        first_col >> detail::floor_log2(kBlock) & (Scales::kCols - kWeightStageCols / kBlock);
    const auto word = stage.template tile<2>(0, site).ptr + offset_in<kScales>(0, skipped) +
                      scales_[0] + offset_in<kScales>(0, col / kBlock & -4);
    const u32 of_upper = word.template as<u32>().load(site);
    const u32 of_lower = (word + offset_in<kScales>(8, 0)).template as<u32>().load(site);

    u32 pairs[UnpackedWeights::kPairs];
    TILEPIPE_UNROLL
    for (int k = 0; k < kUnpackedCols; k += kPieceCols) {
      const auto piece = stage.template tile<1>(0, site).ptr + pieces_[(col + k) / kPieceCols];
      unpack_piece(pairs + AccumulatorMap::pair_at(k), piece, site);
      unpack_piece(pairs + AccumulatorMap::pair_at(k) + 1, piece + offset_in<kValues>(8, 0), site);
    }

    TILEPIPE_UNROLL
    for (int k = 0; k < kUnpackedCols; k += 2 * kBlock) {
      // Two blocks' scales, each for the upper row and then the lower one.
      const u32 codes =
          isa::prmt(of_upper, of_lower, (col + k) / kBlock % 4 == 0 ? 0x5140 : 0x7362);
      const Vector<u32, 2> factors = factors_of(codes, pairs);
      TILEPIPE_UNROLL
      for (int i = AccumulatorMap::pair_at(k); i < AccumulatorMap::pair_at(k + 2 * kBlock); ++i) {
        const u32 both_rows = factors[AccumulatorMap::col_of(2 * i) / kBlock % 2];
        out.registers[{i, site}] =
            isa::mul_bf16x2(pairs[i], isa::both_halves(both_rows, AccumulatorMap::half_of(2 * i)));
      }
    }
  }

 private:
  static constexpr int kBlock = block_of(Format);
  static constexpr bool kFourBits = element_type_of(Format) == DType::kE2m1;
  // The swizzle moves pieces of 16 bytes.
  static constexpr int kPieceCols = 16 * elements_per_byte(Format);
  static constexpr int kPieces = kWeightStageCols / kPieceCols;

  // This thread's pairs of one row's piece, to every other place of `pairs`. 4-bit ones are as
  // `kFp4InBf16`.
  TILEPIPE_DEVICE void unpack_piece(u32* pairs, SharedPtr<const u8> piece, Site site) const {
    if constexpr (kFourBits) {
      // A row's four threads load the same words, and each takes its byte of every word.
      const Vector<u32, 4> words = piece.as<u32>().load<4>(site);
      const auto [selector, magnitudes] = masks_;
      TILEPIPE_UNROLL
      for (int i = 0; i < 4; i += 2) {
        // With a byte twice in each half, one shift puts both codes' magnitudes 7 bits below their
        // signs. The second code is then in its place, and the first 4 bits short of it.
        const u32 twice = isa::prmt(words[i], words[i + 1], selector);
        const u32 second = twice ^ ((twice ^ twice << 2) & magnitudes);
        const u32 first = second << 4;
        pairs[2 * i] = isa::prmt(first, second, 0x5410) & detail::kFp4InBf16;
        pairs[2 * i + 2] = isa::prmt(first, second, 0x7632) & detail::kFp4InBf16;
      }
    } else {
      // A pair is one load, where a wider one would need as many instructions again to pick it out.
      TILEPIPE_UNROLL
      for (int i = 0; i < 2; ++i) pairs[2 * i] = widened((piece + 8 * i).as<e4m3>().load<2>(site));
    }
  }

  // For each of two blocks, what its pairs in the upper row and in the lower one are multiplied by.
  // Two blocks of MXFP4 are all of `pairs`, which this may multiply by part of their factors.
  TILEPIPE_DEVICE static Vector<u32, 2> factors_of(
      u32 codes, [[maybe_unused]] u32 (&pairs)[UnpackedWeights::kPairs]) {
    if constexpr (detail::has_mantissa_scales(Format)) {
      constexpr u32 kFactor = (bit_cast<u32>(0x1p126F / detail::kNvFp4Shortfall) >> 16) * 0x10001;
      const auto of = [](u32 two) {
        return isa::mul_bf16x2(widened(bit_cast<Vector<e4m3, 2>>(static_cast<u16>(two))), kFactor);
      };
      return {{of(codes), of(isa::prmt(codes, 0, 0x4432))}};
    } else {
      if constexpr (kFourBits) {
        // Scales of at most 1 have room for the 2^126 that the codes lack, which saves a product
        // for each pair.
        if ((codes & 0x80808080) == 0) {
          return {{(isa::prmt(codes, 0, 0x4140) + 0x7e007e) << 7,
                   (isa::prmt(codes, 0, 0x4342) + 0x7e007e) << 7}};
        }
        constexpr u32 kTwoTo126 = 0x7e807e80;
        TILEPIPE_UNROLL
        // NOLINTNEXTLINE(modernize-loop-convert): unrolled loops use indices.
        for (int i = 0; i < UnpackedWeights::kPairs; ++i)
          pairs[i] = isa::mul_bf16x2(pairs[i], kTwoTo126);
      }
      // A code is a bf16's exponent. If its bits are all alike it needs the mantissa's first bit
      // too, which makes 0 into 2^-127, and 255 into NaN.
      const u32 alike = (0x80808080 - ((codes ^ codes >> 1) & 0x7f7f7f7f)) & 0x80808080;
      return {{isa::prmt(alike, codes, 0x5140) >> 1, isa::prmt(alike, codes, 0x7362) >> 1}};
    }
  }

  // As bf16, through f16, which keeps NaN.
  TILEPIPE_DEVICE static u32 widened(Vector<e4m3, 2> codes) {
    return detail::to_bf16_pair(isa::cvt<f16>(codes));
  }

  int pieces_[kPieces] = {};  // Offsets in a tile, for the thread's upper row.
  int scales_[1] = {};
  u32 masks_[2] = {};  // Which byte of two words is the thread's, and where magnitudes go.
};

// The bytes of a stage of `PackedWeights`, values and scales together. `rows` is a multiple of 64.
constexpr Layout packed_weights_layout(MicroFormat format, int rows) {
  using detail::Packing;
  const int bytes = kWeightStageCols / Packing::kCols * Packing{format}.bytes();
  return Layout::row_major(rows / Packing::kRows * bytes / Packing::kLineBytes,
                           Packing::kLineBytes);
}

// The blocks of packing.h, which take fewer instructions.
template <MicroFormat Format, int Rows> struct PackedWeights {
  static_assert(element_type_of(Format) == DType::kE2m1, "Only 4-bit weights are packed.");
  static constexpr MicroFormat kFormat = Format;
  static constexpr int kRows = Rows;
  static constexpr Layout kBlocks = packed_weights_layout(Format, Rows);
  using Blocks = SMemTile<u8, kBlocks>;
  template <class Tokens> using PayloadWith = Payload<Tokens, Blocks>;

  // As that of `StoredWeights`.
  class Reader {
   public:
    Reader() = default;
    TILEPIPE_DEVICE Reader(int row, int /*first_row*/) {
      const int band = row / Packing::kRows * (kWeightStageCols / Packing::kCols) * kBlockWords;
      const int thread = row % Packing::kRows * 2 + isa::lane_index();
      offsets_[0] = 4 * (band + 4 * thread);
      offsets_[1] = 4 * (band + thread / 4 * kWords) + Packing::kValueBytes;
      isa::pin(offsets_);
    }

    template <class Stage>
    TILEPIPE_DEVICE void unpack(UnpackedWeights& out, const Stage& stage, int /*first_col*/,
                                int col, Site site) const {
      constexpr Packing kPacking{Format};
      const auto block =
          stage.template tile<1>(0, site).ptr + col / Packing::kCols * kPacking.bytes();
      const auto words = (block + offsets_[0]).template as<u32>().template load<4>(site);
      const auto scales = (block + offsets_[1]).template as<u32>().template load<kWords>(site);
      TILEPIPE_UNROLL
      for (int pair = 0; pair < UnpackedWeights::kPairs; ++pair) {
        const int which = AccumulatorMap::col_of(2 * pair) / block_of(Format);
        const u32 both_rows = kPacking.scale_pair(scales[which / 2], which % 2);
        out.registers[{pair, site}] =
            isa::mul_bf16x2(Packing::pair(words[pair / 4], pair % 4),
                            isa::both_halves(both_rows, AccumulatorMap::half_of(2 * pair)));
      }
    }

   private:
    using Packing = detail::Packing;
    static constexpr int kWords = Packing{Format}.scale_words();
    static constexpr int kBlockWords = Packing{Format}.bytes() / 4;

    int offsets_[2] = {};  // In bytes, of the thread's values and of its scales.
  };

  // The 64 columns from `col` of a stage, for this warp's 16 rows from `row`.
  template <class Stage>
  TILEPIPE_DEVICE static void unpack(UnpackedWeights& out, const Stage& stage, int row, int col,
                                     Site site) {
    Reader(row, 0).unpack(out, stage, 0, col, site);
  }
};

}  // namespace tilepipe
