// Tiles to and from a matrix in global memory, at any strides.
//
//   tile_load(a, p.a, {row, col}, batch);
//   tile_store(p.out, a, {row, col}, batch);
//
// A tile may hang over any edge: what is outside reads as zero and is not written. A complex tile
// takes a real matrix whose rows hold real and imaginary parts in turn; its origin counts pairs.
#pragma once

#include <tilepipe/ops/tile/device/elementwise.h>
#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe {
namespace detail {

// The part of a matrix that a tile covers, cut into the pieces that one access moves.
template <int Threads, class Tile, class T> struct Window {
  using Element = typename CheckedTile<Tile>::Element;
  using Number = Mutable<T>;
  static_assert(kSame<Part<Element>, Number>,
                "The tile and the matrix differ in type: move a tile of the matrix's type, and "
                "convert it with tile_copy.");
  static constexpr int kParts = kSame<Element, Number> ? 1 : 2;
  static constexpr int kLength = kRun<Tile>;
  static constexpr int kNumbers = kLength * kParts;
  using Piece = Vector<Number, kNumbers>;
  using Spread =
      typename SpreadAmong<Cyclic<Tile::kRows, Tile::kCols / kLength, Threads>, Tile>::Type;

  const GlobalMatrix<T>& matrix;
  Coord origin;
  int batch;
  Site site;

  TILEPIPE_DEVICE bool contains(i64 row, i64 col) const {
    return batch >= 0 && batch < matrix.batches && row >= 0 && row < matrix.rows && col >= 0 &&
           col < matrix.cols;
  }
  // Whether every piece is inside the matrix, and aligned.
  TILEPIPE_DEVICE bool is_whole() const {
    return matrix.template has_vectors<kNumbers>() && origin.col % kLength == 0 &&
           contains(origin.row, i64{origin.col} * kParts) &&
           contains(i64{origin.row} + Tile::kRows - 1,
                    (i64{origin.col} + Tile::kCols) * kParts - 1);
  }
  TILEPIPE_DEVICE GlobalPtr<T> whole_piece(int i, Coord at) const {
    const auto offset = [&](Coord by) { return by.row * matrix.row_stride + by.col * kNumbers; };
    const GlobalPtr<T> corner = matrix(origin.row, origin.col * kParts, batch);
    // In two terms, so that the second can be an instruction's immediate.
    if constexpr (Spread::kRegular) {
      const Coord first = Spread::coord(tile_thread<Spread::kThreads>(site), 0);
      return corner + offset(first) + offset(Spread::coord(0, i));
    } else {
      return corner + offset(at);
    }
  }
  // `f(j, pointer)` for each number j of the piece that is inside the matrix.
  template <class F> TILEPIPE_DEVICE void for_each_inside(Coord at, F f) const {
    const i64 row = i64{origin.row} + at.row;
    TILEPIPE_UNROLL
    for (int j = 0; j < kNumbers; ++j) {
      const i64 col = i64{origin.col} * kParts + at.col * kNumbers + j;
      if (contains(row, col)) f(j, matrix(static_cast<int>(row), static_cast<int>(col), batch));
    }
  }

  template <bool Whole> TILEPIPE_DEVICE Piece load(int i, Coord at) const {
    Piece piece{};
    if constexpr (Whole) {
      piece = whole_piece(i, at).template load<kNumbers>(site);
    } else {
      for_each_inside(at, [&](int j, GlobalPtr<T> number) { piece[j] = number.load(site); });
    }
    return piece;
  }
  template <bool Whole> TILEPIPE_DEVICE void store(int i, Coord at, Piece piece) const {
    if constexpr (Whole) {
      whole_piece(i, at).store(piece, site);
    } else {
      for_each_inside(at, [&](int j, GlobalPtr<T> number) { number.store(piece[j], site); });
    }
  }

  // The rare way near an edge keeps a shared tile's code short.
  template <bool Whole>
  static constexpr int kDepth = !kInShared<Tile> ? Spread::kCount
                                : Whole          ? min_of(Spread::kCount, 8)
                                                 : 1;

  template <bool Whole, class Target> TILEPIPE_DEVICE void read_pieces(Target& tile) const {
    const auto put = [&](int i, Coord at, Piece piece) {
      const auto run = bit_cast<Vector<Element, kLength>>(piece);
      if constexpr (kInShared<Tile>) {
        store_run(tile, at.row, at.col * kLength, run, site);
      } else {
        tile.values[i] = run[0];
      }
    };
    transfer<Spread, kDepth<Whole>>([&](int i, Coord at) { return load<Whole>(i, at); }, put, site);
  }

  template <bool Whole, bool Add> TILEPIPE_DEVICE void write_pieces(const Tile& tile) const {
    const auto get = [&](int i, Coord at) {
      Piece piece;
      if constexpr (kInShared<Tile>) {
        piece = bit_cast<Piece>(load_run<kLength>(tile, at.row, at.col * kLength, site));
      } else {
        piece = bit_cast<Piece>(tile.values[i]);
      }
      if constexpr (Add) {
        const Piece before = load<Whole>(i, at);
        TILEPIPE_UNROLL
        for (int j = 0; j < kNumbers; ++j) {
          piece[j] = cast_to<Number>(
              sum_of(cast_to<Wide<Number>>(before[j]), cast_to<Wide<Number>>(piece[j])));
        }
      }
      return piece;
    };
    transfer<Spread, kDepth<Whole>>(
        get, [&](int i, Coord at, Piece piece) { store<Whole>(i, at, piece); }, site);
  }

  template <class Target> TILEPIPE_DEVICE void read(Target& tile) const {
    is_whole() ? read_pieces<true>(tile) : read_pieces<false>(tile);
    if constexpr (kInShared<Tile>) tile_sync<Threads>(site);
  }
  template <bool Add> TILEPIPE_DEVICE void write(const Tile& tile) const {
    static_assert(!kConst<T>, "This matrix is read-only: declare it without const.");
    is_whole() ? write_pieces<true, Add>(tile) : write_pieces<false, Add>(tile);
    if constexpr (kInShared<Tile>) tile_sync<Threads>(site);
  }
};

}  // namespace detail

// Fills a shared or register tile from `origin` of matrix `batch`.
template <int Threads = kBlockDim, class Tile, class T>
TILEPIPE_DEVICE void tile_load(Tile&& tile, const GlobalMatrix<T>& from, Coord origin = {},
                               int batch = 0, Site site = Site::here()) {
  detail::Window<Threads, detail::Bare<Tile>, T>{from, origin, batch, site}.read(tile);
}

// Writes a shared or register tile at `origin` of matrix `batch`.
template <int Threads = kBlockDim, class T, class Tile>
TILEPIPE_DEVICE void tile_store(const GlobalMatrix<T>& to, const Tile& tile, Coord origin = {},
                                int batch = 0, Site site = Site::here()) {
  detail::Window<Threads, Tile, T>{to, origin, batch, site}.template write<false>(tile);
}

// Adds the tile to what the matrix holds. It is not atomic, so it repeats bit for bit, but no other
// block may touch those elements.
template <int Threads = kBlockDim, class T, class Tile>
TILEPIPE_DEVICE void tile_add_to(const GlobalMatrix<T>& to, const Tile& tile, Coord origin = {},
                                 int batch = 0, Site site = Site::here()) {
  detail::Window<Threads, Tile, T>{to, origin, batch, site}.template write<true>(tile);
}

}  // namespace tilepipe
