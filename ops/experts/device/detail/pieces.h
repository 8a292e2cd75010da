// What the expert layer's small kernels share. Each thread moves a piece of a row: 8 elements, from
// a column that is a multiple of 8.
#pragma once

#include <tilepipe/ops/formats/fp8/device/kernel.h>

namespace tilepipe::detail {

inline constexpr int kPieceCols = 8;
template <class T> using PieceOf = Vector<T, kPieceCols>;

// Where each choice of an expert went. Token t's k-th has the number t * top_k + k.
struct Routes {
  GlobalPtr<i32> rows;       // In the products, or -1 if the expert is not here.
  GlobalPtr<i32> experts;    // Counted from this rank's first.
  GlobalPtr<float> weights;  // 0 if the expert is not here.
};

template <class T> inline constexpr int kWidestAccess = 16 / static_cast<int>(sizeof(T));

// Whether every piece of the matrix is whole, and aligned for accesses of 16 bytes.
template <class T> constexpr bool has_wide_pieces(const GlobalMatrix<T>& matrix) {
  return matrix.cols % kPieceCols == 0 && matrix.template has_vectors<kWidestAccess<T>>();
}

// A piece whose load may still be in flight. It stays in words until it is needed: as elements, the
// compiler takes it apart at once, which waits for it.
template <class T> class LoadedPiece {
  static constexpr int kAccess = kWidestAccess<T>;

 public:
  // What is past the edges reads as zeros. `Wide` needs `has_wide_pieces`, and does not branch.
  template <bool Wide>
  TILEPIPE_DEVICE void load(const GlobalMatrix<const T>& matrix, int row, int col) {
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieceCols / kAccess; ++i) {
      if constexpr (!Wide) {
        words_[i] = bit_cast<Words>(matrix.template load<kAccess>(row, col + i * kAccess));
      } else if (matrix.contains(row, col)) {
        words_[i] = (matrix(row, 0) + (col + i * kAccess)).template as<u32>().template load<4>();
      }
    }
  }
  TILEPIPE_DEVICE PieceOf<T> get() const { return bit_cast<PieceOf<T>>(words_); }

 private:
  using Words = Vector<u32, 4>;
  Vector<Words, kPieceCols / kAccess> words_ = {};
};

template <bool Wide, class T>
TILEPIPE_DEVICE PieceOf<T> load_piece(const GlobalMatrix<const T>& matrix, int row, int col) {
  LoadedPiece<T> piece;
  piece.template load<Wide>(matrix, row, col);
  return piece.get();
}

template <class T> TILEPIPE_DEVICE PieceOf<float> widened(const PieceOf<T>& piece) {
  PieceOf<float> wide;
  TILEPIPE_UNROLL
  for (int i = 0; i < kPieceCols; ++i) wide[i] = isa::cvt<float>(piece[i]);
  return wide;
}

template <class T> TILEPIPE_DEVICE PieceOf<T> narrowed(const PieceOf<float>& piece) {
  Vector<Vector<T, 2>, kPieceCols / 2> pairs;
  TILEPIPE_UNROLL
  for (int i = 0; i < kPieceCols / 2; ++i) pairs[i] = isa::cvt<T>(piece[2 * i], piece[2 * i + 1]);
  return bit_cast<PieceOf<T>>(pairs);
}

// A matrix of bf16, f16 or f32, so that one kernel serves all three.
struct AnyFloats {
  MatrixHandle handle;
  DType type;

  // Gives `read(matrix)` for the matrix in its own type.
  template <class F> TILEPIPE_DEVICE auto visit(F read) const {
    if (type == DType::kBf16) return read(GlobalMatrix<const bf16>{handle});
    if (type == DType::kF16) return read(GlobalMatrix<const f16>{handle});
    return read(GlobalMatrix<const float>{handle});
  }
};

// The A of a product, in the workspace. Its rows are padded to whole pieces.
struct StagedRows {
  MatrixHandle values;
  MatrixHandle scales;  // Of FP8.
};

// A piece as a product takes it: bf16, f16, or e4m3 with a scale for each 128 columns.
template <class T, bool PowersOfTwo> class StagedPiece {
  static constexpr bool kQuantized = kSame<T, e4m3>;

 public:
  // The whole warp calls it, for the pieces of 256 columns, with zeros past the edge.
  template <class From> TILEPIPE_DEVICE explicit StagedPiece(const PieceOf<From>& piece) {
    if constexpr (kSame<From, T>) {
      values_ = piece;
    } else if constexpr (kQuantized) {
      quantize(widened(piece));
    } else {
      values_ = narrowed<T>(piece);
    }
  }

  TILEPIPE_DEVICE void store(const StagedRows& to, int row, int col) const {
    if (col >= to.values.cols) return;
    (GlobalMatrix<T>{to.values}(row, 0) + col).store(values_);
    if (kQuantized && col % kScaleBlock == 0)
      GlobalMatrix<float>{to.scales}(row, quotient(col, kScaleBlock)).store(scale_);
  }

 private:
  TILEPIPE_DEVICE void quantize(PieceOf<float> piece) {
    using Quantizer = QuantizeFp8<QuantizeConfig{}>;
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieceCols; ++i) piece[i] = Fp8Scale::admit(piece[i]);
    const Fp8Scale scale(Quantizer::largest_of<Quantizer::kRowLanes>(&piece, 1), PowersOfTwo);
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieceCols; ++i) piece[i] = scale.divide(piece[i]);
    values_ = narrowed<T>(piece);
    scale_ = scale.value();
  }

  PieceOf<T> values_;
  float scale_ = 1;
};

}  // namespace tilepipe::detail
