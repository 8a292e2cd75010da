// What a kernel's `Params` hold for a matrix in global memory, and how TMA cuts a tile into boxes.
// The typed forms are in matrix_io.h; the host fills one with `bind` from bind.h.
#pragma once

#include <tilepipe/layout/algebra.h>
#include <tilepipe/layout/element_types.h>
#include <tilepipe/runtime/isa/operands.h>

namespace tilepipe {

// The element type that a kernel's configuration names.
template <DType Type>
using ElementOf =
    detail::Select<Type == DType::kI8, i8,
                   detail::Select<Type == DType::kU8, u8,
                                  detail::Select<Type == DType::kI32, i32, FloatOf<Type>>>>;

// A batch of matrices. Strides are in elements.
struct MatrixHandle {
  TensorMap map;  // Set only for access by TMA.
  u64 address;
  i64 batch_stride;
  i64 row_stride;
  i64 col_stride;
  int batches;
  int rows;
  int cols;
  int tma_cols = 0;  // Those that the map covers.
  // How long L2 keeps what TMA loads from it. Set it after `bind`.
  isa::L2Policy policy = isa::L2Policy::kNormal;
};

// The most dimensions that TMA takes.
inline constexpr int kMaxTensorRank = 5;

// A tensor that only TMA reaches. The typed forms are in tensor_io.h.
struct TensorHandle {
  TensorMap map;
  int shape[kMaxTensorRank];  // Outermost first. Those past its rank are 0.
  // How long L2 keeps what TMA loads from it. Set it after `bind`.
  isa::L2Policy policy = isa::L2Policy::kNormal;
};

// What one TMA instruction moves. No rows means that TMA cannot fill the tile.
struct TmaBox {
  int rows = 0;
  int cols = 0;
  int swizzle_bytes = 16;

  // The box for a tile of two modes, of whose rows each of `blocks` blocks fetches a slice.
  static constexpr TmaBox of(const Layout& tile, int element_bytes, int blocks = 1) {
    if (tile.rank() != 2) return {};
    const Layout down = coalesce(tile.mode(0));
    const Layout along = coalesce(tile.mode(1));
    const int span = tile.swizzle.span_bytes();
    TmaBox box{down.size() / blocks, down.stride[0], span};
    if (down.size() == 1)
      box.cols = along.size() <= 256 ? along.size() : detail::gcd(along.size(), 256);
    const int row_bytes = box.cols * element_bytes;
    bool fits = down.leaves == 1 && box.rows * blocks == down.size() && box.rows <= 256 &&
                box.cols >= 1 && box.cols <= 256 && row_bytes % 16 == 0 && along.stride[0] == 1 &&
                along.shape[0] % box.cols == 0 && tile.swizzle == Swizzle::of_bytes(span) &&
                span <= 128 && (span == 16 || row_bytes == span);
    // Every box starts on 128 bytes of shared memory.
    fits = fits && (blocks == 1 || box.rows * row_bytes % 128 == 0);
    for (int col = box.cols; fits && col < along.size(); col += box.cols) {
      fits = along(col) * element_bytes % 128 == 0;
    }
    return fits ? box : TmaBox{};
  }

  friend constexpr bool operator==(TmaBox, TmaBox) = default;
};

// How a kernel reaches a matrix.
struct MatrixAccess {
  enum class Way : u8 { kThreads, kTmaLoad, kTmaStore, kRaggedStore, kPagedLoad, kBulk };

  DType dtype = DType::kF32;
  Way way = Way::kThreads;
  TmaBox box = {};
};

// The same for a tensor. The box's rows are `extents` of all its dimensions but the last.
struct TensorAccess {
  MatrixAccess matrix;
  int rank = 2;
  int extents[kMaxTensorRank - 1] = {};
};

}  // namespace tilepipe
