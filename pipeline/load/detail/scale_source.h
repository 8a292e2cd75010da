// One-byte scales in global memory, as the source of a tile: a `scale_factor_layout` one,
// unless the source says otherwise.
//
//   producer.acquire().load(..., p.sfa.at(row, k / block));
//
// Scales past the edges read as 0, which is finite in both types: a NaN there would spoil a sum
// even though the elements beside it are 0.
#pragma once

#include <tilepipe/layout/microscaled.h>
#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe::detail {

inline constexpr int kScaleAtomWords = kScaleAtomBytes / 4;

// What the host fills in for any of the sources.
template <class Matrix = MatrixHandle> struct ScaleHandle {
  Matrix matrix;
  ScaleLayout layout;
};

// The words of 128 rows of a tile: an atom to a row.
constexpr Layout scale_atoms_layout(int scales) {
  return Layout::row_major(scales / kScaleAtomCols, kScaleAtomWords);
}

// Interleaved scales are the tile's own bytes. They are bound as u32 [rows / 128, atoms, 128].
template <class Tile> struct TmaScales {
  static constexpr Layout kAtoms = scale_atoms_layout(Tile::kCols);
  using Atoms = SMemTile<u32, kAtoms>;

  ScaleHandle<TmaSource<Atoms>> scales;

  struct Box {
    static constexpr int kTmaBytes = Tile::kSize;
    static constexpr Multicast kMulticast{};

    const TmaSource<Atoms>& atoms;
    Coord first;  // In atoms.
    Site site;
    int step = 1;  // From one band of 128 rows to the next.

    TILEPIPE_DEVICE void start_tma(Tile tile, MbarPtr full, int /*rank*/) const {
      TILEPIPE_UNROLL
      for (int i = 0; i < Tile::kRows / kScaleAtomRows; ++i) {
        const Atoms to{tile.ptr.template as<u32>() + i * Atoms::kSize};
        atoms.at(first.col, 0, first.row + i * step, site).start_tma(to, full);
      }
    }
    template <int Threads> constexpr void copy_by_threads(Tile /*tile*/, int /*thread*/) const {}
  };

  // From the atom that holds this scale.
  constexpr Box at(int row, int block, Site site = Site::here()) const {
    return {scales.matrix, {row / kScaleAtomRows, block / kScaleAtomCols}, site};
  }
  // For a tile of 256 rows, whose second half is `rows` below its first.
  constexpr Box halves_at(int row, int rows, int block, Site site = Site::here()) const {
    return {
        scales.matrix, {row / kScaleAtomRows, block / kScaleAtomCols}, site, rows / kScaleAtomRows};
  }
  TILEPIPE_DEVICE void prefetch() const { scales.matrix.prefetch(); }
};

// Row-major scales, bound as bytes, for a row-major tile that is a power of two wide.
template <class Tile> struct TmaScaleWindows {
  ScaleHandle<TmaSource<Tile>> scales;

  // From the last multiple of the tile's width at or before `block`.
  constexpr auto at(int row, int block, int batch = 0, Site site = Site::here()) const {
    return scales.matrix.at(row, block & -Tile::kCols, batch, site);
  }
  TILEPIPE_DEVICE void prefetch() const { scales.matrix.prefetch(); }
};

// Either layout at any strides, bound as bytes. The producer's threads gather it a word at a time,
// so the tile may be row-major too.
template <class Tile> struct GatheredScales {
  ScaleHandle<GlobalMatrix<const u8>> scales;

  struct Box {
    static constexpr int kTmaBytes = 0;
    static constexpr Multicast kMulticast{};

    const ScaleHandle<GlobalMatrix<const u8>>& scales;
    Coord origin;
    int batch;
    Site site;
    int gap = 0;  // Rows of the matrix that are skipped between the tile's two halves.

    constexpr void start_tma(Tile /*tile*/, MbarPtr /*full*/, int /*rank*/) const {}
    template <int Threads> TILEPIPE_DEVICE void copy_by_threads(Tile tile, int thread) const {
      constexpr int kWords = Tile::kSize / 4;
      static_assert(kWords % Threads == 0 || kWords < Threads,
                    "The threads must divide the tile's words.");
      constexpr int kRounds = ceil_div(kWords, Threads);
      if (kWords < Threads && thread >= kWords) return;
      Vector<u8, 4> words[kRounds];
      TILEPIPE_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        const Coord in_tile = place_of(thread + i * Threads);
        Coord at = origin + in_tile + Coord{in_tile.row < Tile::kRows / 2 ? 0 : gap, 0};
        if (scales.layout == ScaleLayout::kInterleaved) at = interleaved_position(at.row, at.col);
        words[i] = fetch(at);
      }
      TILEPIPE_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        const Coord at = place_of(thread + i * Threads);
        tile(at.row, at.col, site).template as<u32>().store(bit_cast<u32>(words[i]), site);
      }
    }

   private:
    // As `GlobalMatrix::load`, but with one address for the four bytes.
    TILEPIPE_DEVICE Vector<u8, 4> fetch(Coord at) const {
      const GlobalMatrix<const u8>& matrix = scales.matrix;
      const int left = matrix.contains(at.row, 0) ? matrix.cols - at.col : 0;
      const GlobalPtr<const u8> first = matrix(at.row, at.col, batch);
      const u64 steps = matrix.address | static_cast<u64>(matrix.row_stride | matrix.batch_stride);
      if (steps % 4 == 0 && matrix.col_stride == 1 && left >= 4) return first.load<4>(site);
      Vector<u8, 4> bytes{};
      TILEPIPE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < left) bytes[i] = (first + i * matrix.col_stride).load(site);
      }
      return bytes;
    }

    // In the order of the tile's memory, so that a warp's stores meet no bank twice.
    static constexpr Coord place_of(int word) {
      constexpr Layout kInverse = right_inverse(Tile::kLayout);
      const int index = offset_in<kInverse>(4 * word);
      return {index % Tile::kRows, index / Tile::kRows};
    }
  };

  constexpr Box at(int row, int block, int batch = 0, Site site = Site::here()) const {
    return {scales, {row, block}, batch, site};
  }
  // The scales of what a `HalvesSource` loads at `row`, from a matrix of `rows`.
  constexpr Box halves_at(int row, int rows, int block, int batch = 0,
                          Site site = Site::here()) const {
    return {scales, {row >> 1, block}, batch, site, (rows >> 1) - Tile::kRows / 2};
  }

  TILEPIPE_DEVICE void prefetch() const {}
};

}  // namespace tilepipe::detail
