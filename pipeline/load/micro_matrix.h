// A microscaled tensor as a member of a kernel's `Params`, reached by threads at any strides.
//
//   struct Params { MicroMatrix<const u8> weights; };
//   Vector<float, 8> x = p.weights.fetch<MicroFormat::kMxFp4, 8>(row, col, batch).widen<float>();
#pragma once

#include <tilepipe/layout/microscaled.h>
#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/runtime/isa/packed.h>

namespace tilepipe {

// Scales in either layout. `Byte` is const for an input.
template <class Byte> struct ScaleMatrix {
  GlobalMatrix<Byte> bytes;
  ScaleLayout layout;

  // Where in `bytes` the scale of this row and block of K is.
  constexpr Coord position(int row, int block) const {
    return layout == ScaleLayout::kInterleaved ? interleaved_position(row, block)
                                               : Coord{row, block};
  }
  // The padding of interleaved scales counts.
  constexpr bool contains(int row, int block) const {
    const Coord at = position(row, block);
    return bytes.contains(at.row, at.col);
  }
  // That scale's address, with no check of the bounds.
  constexpr GlobalPtr<Byte> operator()(int row, int block, int batch = 0) const {
    const Coord at = position(row, block);
    return bytes(at.row, at.col, batch);
  }
};

// An infinity becomes NaN, and all else stays as it is.
TILEPIPE_DEVICE float finite_or_nan(float x) { return isa::fma_rn(x, 0.0F, x); }

// The value of a block's one-byte scale.
template <MicroFormat Format> TILEPIPE_DEVICE float widen_scale(u8 code) {
  if constexpr (scale_type_of(Format) == DType::kUe4m3) {
    return isa::cvt<float>(isa::cvt<f16>(Vector<e4m3, 2>{{{code}, {0}}})[0]);
  } else {
    // As an exponent field, 0 would be zero and not 2^-127, and 255 infinity and not NaN.
    return finite_or_nan(bit_cast<float>(max_of(u32{code} << 23, 1U << 22)));
  }
}

// `Width` neighbours of one block as they are stored.
template <MicroFormat Format, int Width> struct MicroPiece {
  static constexpr int kBytes = Width / elements_per_byte(Format);

  // Held as bytes, each would take a register of its own.
  using Word = detail::Select<kBytes == 2, u16, u32>;
  static constexpr int kWords = kBytes / sizeof(Word);

  Vector<Word, kWords> codes;
  u8 scale;

  // The elements times the block's scale, which is exact in f32 unless it overflows; then times
  // NVFP4's `tensor_scale`, and rounded to `To`.
  template <class To> TILEPIPE_DEVICE Vector<To, Width> widen(float tensor_scale = 1) const {
    const float factor = widen_scale<Format>(scale);
    const auto value = [&](int i) {
      const float x = isa::mul_rn(element(i), factor);
      return has_tensor_scale(Format) ? isa::mul_rn(x, tensor_scale) : x;
    };
    Vector<Vector<To, 2>, Width / 2> pairs;
    TILEPIPE_UNROLL
    for (int i = 0; i < Width / 2; ++i) pairs[i] = isa::cvt<To>(value(2 * i), value(2 * i + 1));
    return bit_cast<Vector<To, Width>>(pairs);
  }

  // Moves the codes up by a byte.
  TILEPIPE_DEVICE void push_front(u8 byte) {
    TILEPIPE_UNROLL
    for (int i = kWords - 1; i > 0; --i)
      codes[i] = static_cast<Word>(codes[i] << 8 | codes[i - 1] >> 24);
    codes[0] = static_cast<Word>(codes[0] << 8 | byte);
  }

 private:
  TILEPIPE_DEVICE float element(int i) const {
    if constexpr (elements_per_byte(Format) == 1) {
      const auto pairs = bit_cast<Vector<Vector<e4m3, 2>, Width / 2>>(codes);
      return isa::cvt<float>(isa::cvt<f16>(pairs[i / 2])[i % 2]);
    } else {
      // With its exponent at the bottom of f32's, the code is its value times 2^-126.
      const auto top = static_cast<i32>(u32{codes[i / 8]} << (28 - i % 8 * 4));
      return isa::mul_rn(bit_cast<float>(static_cast<u32>(top >> 6) & 0x81c00000), 0x1p126F);
    }
  }
};

// NVFP4's f32 for the whole tensor, or for each of its matrices. With no address it is 1.
template <class Float> struct TensorScale {
  GlobalPtr<Float> first;
  i64 batch_stride;

  constexpr GlobalPtr<Float> operator()(int batch) const { return first + batch * batch_stride; }
  TILEPIPE_DEVICE float load(int batch) const {
    return first.address == 0 ? 1.0F : (*this)(batch).load();
  }
};

// `Byte` is u8, or const u8 for an input. fp4 `values` are two to a byte.
template <class Byte> struct MicroMatrix {
  GlobalMatrix<Byte> values;
  ScaleMatrix<Byte> scales;
  TensorScale<detail::Select<detail::kConst<Byte>, const float, float>> tensor_scale;

  // From a column that is a multiple of `Width`, with zeros past the edges.
  template <MicroFormat Format, int Width>
  TILEPIPE_DEVICE MicroPiece<Format, Width> fetch(int row, int col, int batch) const {
    using Piece = MicroPiece<Format, Width>;
    const int byte = col / elements_per_byte(Format);
    if (!values.contains(row, byte)) return {};
    Piece piece{{}, scales(row, col / block_of(Format), batch).load()};
    const GlobalPtr<Byte> first = values(row, byte, batch);
    if (values.template has_vectors<Piece::kBytes>() && byte + Piece::kBytes <= values.cols) {
      piece.codes = first.template as<typename Piece::Word>().template load<Piece::kWords>();
      return piece;
    }
    // From the last byte to the first, so that the loop can stay rolled.
    TILEPIPE_NO_UNROLL
    for (int i = min_of(values.cols - byte, Piece::kBytes) - 1; i >= 0; --i)
      piece.push_front((first + i * values.col_stride).load());
    return piece;
  }
};

}  // namespace tilepipe
