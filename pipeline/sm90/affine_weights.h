// INT4, int8 or FP8 weights in a stage as checkpoints store them, as a form for `UnpackingMma`.
//
//   using Weights = AffineWeights<AffineScheme{.group = 128}, bf16, 128>;
//   using Pipe = InputTilePipeline<Weights::PayloadWith<TokenTile>, 4>;
//
// Each weight is (value - zero) * scale in the tokens' type. The difference is exact; the scale and
// the product are rounded.
#pragma once

#include <tilepipe/pipeline/sm90/affine_scheme.h>
#include <tilepipe/pipeline/sm90/micro_weights.h>

namespace tilepipe {

// The bytes of `rows` rows of a stage's values.
constexpr Layout affine_values_layout(AffineScheme scheme, int rows) {
  const int bytes = kWeightStageCols / scheme.packing();
  return k_major(1, rows, bytes, bytes);
}

// Scales and zero points have a line for each group of the stage. Those of square blocks have a
// line for each 128 rows, of the four stages that make up TMA's narrowest box.
constexpr Layout affine_scales_layout(AffineScheme scheme, int rows) {
  return scheme.square ? Layout::row_major(ceil_div(rows, kWeightStageCols), 4)
                       : Layout::row_major(kWeightStageCols / scheme.cols_of_stage(), rows);
}

// `T` is the tokens' type.
template <AffineScheme S, class T, int Rows> struct AffineWeights {
  static_assert(kWeightStageCols % S.cols_of_stage() == 0 && S.cols_of_stage() % 16 == 0 &&
                    S.group % S.cols_of_stage() == 0,
                "A group has 16, 32 or 64 columns, or a multiple of 128.");
  static_assert(S.scaled || !S.zero_points, "Zero points come with scales.");
  static_assert(!S.packed || S.packing() == 2, "Only INT4 weights are packed.");
  static constexpr int kRows = Rows;
  static constexpr Layout kValues = affine_values_layout(S, Rows);
  static constexpr Layout kScales = affine_scales_layout(S, Rows);
  using Values = SMemTile<u8, kValues>;
  using Scales = SMemTile<FloatOf<S.scale>, kScales>;
  using Zeros = SMemTile<i8, kScales>;
  // A stage's payload: the tokens, the values, and any scales and zero points, in that order.
  template <class Tokens>
  using PayloadWith = detail::Select<
      S.zero_points, Payload<Tokens, Values, Scales, Zeros>,
      detail::Select<S.scaled, Payload<Tokens, Values, Scales>, Payload<Tokens, Values>>>;

  // A byte in the low bits of a 16-bit float is its own value times the least subnormal. One fma
  // takes the zero point from that, and raises it as far as a factor can: to `kUnit` times the
  // value.
  static constexpr bool kBf16 = detail::kSame<T, bf16>;
  static constexpr bool kIntegers = !is_float(S.element);
  static constexpr float kRaise = kBf16 ? 0x1p127F : 0x1p15F;
  static constexpr float kUnit = kBf16 ? 0x1p-6F : 0x1p-9F;
  // f16 has no range to spare, so there the scale makes up for the unit. Otherwise the sums do.
  static constexpr bool kRaisesScales = S.scaled && !kBf16;
  static constexpr float kShortfall = kIntegers && !kRaisesScales ? 1 / kUnit : 1;

  // Of this warp's 16 rows from `row`.
  class Reader;
};

template <AffineScheme S, class T, int Rows> class AffineWeights<S, T, Rows>::Reader {
 public:
  Reader() = default;
  TILEPIPE_DEVICE Reader(int row, int first_row) {
    const Coord mine = Operand::coord(0) + Coord{row, 0};
    constexpr Swizzle kSwizzle = kValues.swizzle;
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      const int byte = S.packed ? S.packed_nibble(kPieceCols * i + mine.col) / 2
                                : 16 * i + (kIntegers ? 0 : mine.col);
      pieces_[i] = kSwizzle(offset_in<kValues>(mine.row, byte));
    }
    own_[0] = S.square ? offset_in<kScales>(mine.row / kWeightStageCols, 0) : mine.row;
    // The thread's byte of a word for both halves, or one of its two bytes of two words for each.
    own_[1] = kFourBits ? 0x1111 * (mine.col / 2) : 0x1111 * mine.col + 0x1100;
    // Without the pins, the compiler works these out again for each stage.
    isa::pin(pieces_);
    isa::pin(own_);
    // An fma takes one constant, and ptxas would move a second into a register for each pair. It
    // cannot know that the row is not negative.
    constexpr u32 kOffsets = pair_of(-kBias * kUnit, -kBias * kUnit);
    offsets_ = kOffsets | static_cast<u32>(first_row) >> 31;
  }

  // The 64 columns from `col` of the stage that starts at `first_col` of the matrix. A stage's
  // parts are unpacked in order.
  template <class Stage>
  TILEPIPE_DEVICE void unpack(RegisterTile<T, kUnpackedCols>& out, const Stage& stage,
                              int first_col, int col, Site site) {
    TILEPIPE_UNROLL
    for (int k = 0; k < kUnpackedCols; k += kPieceCols) {
      u32 codes[2][kPieceCols / 8];
      TILEPIPE_UNROLL
      for (int lower = 0; lower < 2; ++lower) {
        read_piece(codes[lower],
                   stage.template tile<1>(0, site).ptr + pieces_[(col + k) / kPieceCols] +
                       offset_in<kValues>(8 * lower, 0),
                   site);
      }
      TILEPIPE_UNROLL
      for (int i = 0; i < kPieceCols / 8; ++i) {
        if constexpr (S.scaled) {
          if (const int at = col + k + 8 * i; at % S.cols_of_stage() == 0)
            read_group(stage, first_col, at / S.cols_of_stage(), site);
        }
        TILEPIPE_UNROLL
        for (int lower = 0; lower < 2; ++lower) {
          out.registers[{AccumulatorMap::pair_at(k + 8 * i) + lower, site}] =
              weights_of(codes[lower][i], lower, i % 2);
        }
      }
    }
  }

 private:
  using Operand = RegisterTile<T, kUnpackedCols>;
  static constexpr bool kFourBits = S.packing() == 2;
  // Of one load. The swizzle moves pieces of 16 bytes.
  static constexpr int kPieceCols = S.packed ? kUnpackedCols : 16 * S.packing();
  static constexpr int kPieces = kWeightStageCols / kPieceCols;
  static constexpr float kBias = kFourBits ? 8 : 128;  // Of a code, over its value.

  static constexpr u32 pair_of(float low, float high) {
    return T::from(low).bits | u32{T::from(high).bits} << 16;
  }

  // This thread's pair of each 8 columns of one row: integers as unsigned bytes, and FP8 as
  // f16. INT4 stays in its nibble: the upper one for a pair's second, or if packed for odd pairs.
  TILEPIPE_DEVICE void read_piece(u32* codes, SharedPtr<const u8> piece, Site site) const {
    if constexpr (S.packed) {
      const Vector<u32, 2> words = piece.as<u32>().load<2>(site);
      TILEPIPE_UNROLL
      for (int i = 0; i < kPieceCols / 8; ++i)
        codes[i] = words[i / 4] >> i % 4 / 2 * 8 & 0x000f000fU << i % 2 * 4;
    } else if constexpr (kIntegers) {
      // A row's four threads load the same words.
      const Vector<u32, 4> words = piece.as<u32>().load<4>(site);
      const auto selector = static_cast<u32>(own_[1]);
      TILEPIPE_UNROLL
      for (int i = 0; i < kPieceCols / 8; ++i) {
        if constexpr (kFourBits) {
          codes[i] = isa::prmt(words[i], 0, selector) & 0x00f0000f;
        } else {
          codes[i] = isa::mask_and_flip(isa::prmt(words[2 * i], words[2 * i + 1], selector),
                                        0x00ff00ff, 0x00800080);
        }
      }
    } else {
      TILEPIPE_UNROLL
      for (int i = 0; i < 2; ++i) {
        codes[i] = bit_cast<u32>(
            isa::cvt<f16>((piece + 8 * i).as<FloatOf<S.element>>().template load<2>(site)));
      }
    }
  }

  template <class Stage>
  TILEPIPE_DEVICE void read_group(const Stage& stage, int first_col, int group, Site site) {
    const int upper = own_[0] + (S.square ? first_col >> 7 & 3 : offset_in<kScales>(group, 0));
    const auto scales = stage.template tile<2>(0, site).ptr + upper;
    if constexpr (S.scale == T::kType && !kRaisesScales) {
      factors_[0] = scales.load(site).bits;
      factors_[1] = (scales + 8).load(site).bits;
    } else {
      const auto wide = [&](int row) {
        const float scale = isa::cvt<float>((scales + row).load(site));
        return kRaisesScales ? isa::mul_rn(scale, 1 / kUnit) : scale;
      };
      const float first = wide(0);
      factors_[0] = bit_cast<u32>(isa::cvt<T>(first, S.square ? first : wide(8)));
    }
    if constexpr (S.zero_points) {
      const auto zeros = (stage.template tile<3>(0, site).ptr + upper).template as<u8>();
      const u32 codes = (zeros.load(site) + (u32{(zeros + 8).load(site)} << 16)) ^ 0x00800080;
      constexpr u32 kLower = pair_of(-kRaise, -kRaise);
      constexpr u32 kRest = pair_of((128 - kBias) * kUnit, (128 - kBias) * kUnit);
      offsets_ = isa::fma_pair<T>(codes, kLower, kRest);
    }
  }

  TILEPIPE_DEVICE u32 weights_of(u32 codes, int lower, int odd) const {
    u32 pair = codes;
    if constexpr (kIntegers) {
      constexpr float kLess = kFourBits ? kRaise / 16 : kRaise;
      constexpr u32 kEven = pair_of(kRaise, S.packed ? kRaise : kLess);
      constexpr u32 kOdd = pair_of(S.packed ? kLess : kRaise, kLess);
      pair = isa::fma_pair<T>(codes, odd == 0 ? kEven : kOdd,
                              S.zero_points ? isa::both_halves(offsets_, lower) : offsets_);
    } else if constexpr (kBf16) {
      pair = detail::to_bf16_pair(bit_cast<Vector<f16, 2>>(codes));
    } else if constexpr (S.scaled) {
      constexpr u32 kUnits = pair_of(kUnit, kUnit);
      pair = isa::mul_pair<T>(codes, kUnits);
    }
    if constexpr (!S.scaled) return pair;
    constexpr bool kApart = S.scale == T::kType && !kRaisesScales;
    return isa::mul_pair<T>(
        pair, kApart ? isa::both_halves(factors_[lower], 0) : isa::both_halves(factors_[0], lower));
  }

  int pieces_[kPieces] = {};  // Offsets in a tile, for the thread's upper row.
  int own_[2] = {};           // The place of its scales, and the selector of its bytes.
  // Of the group in hand, for the upper row and the lower one.
  u32 factors_[2] = {};
  u32 offsets_ = 0;
};

}  // namespace tilepipe
