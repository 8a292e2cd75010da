// Sources (see matrix_io.h) that fill a stage from microscaled tensors.
//
//   producer.acquire().load(p.tokens.at(m, k), p.packed.at(n, k, expert));
#pragma once

#include <tilepipe/pipeline/sm90/micro_weights.h>

namespace tilepipe {

// One stage of a band of `PackedWeights`, as TMA moves it.
constexpr Layout packed_band_layout(MicroFormat format) {
  return packed_weights_layout(format, detail::Packing::kRows);
}

// For `PackedWeights`. It is bound to bytes of the shape [bands of 64 rows, lines along K, 256].
template <MicroFormat Format, int Rows> struct PackedSource {
  static constexpr Layout kBand = packed_band_layout(Format);
  using Band = SMemTile<u8, kBand>;
  using Tile = typename PackedWeights<Format, Rows>::Blocks;

  TmaSource<Band> bands;

  struct Box {
    static constexpr int kTmaBytes = Tile::kSize;
    static constexpr Multicast kMulticast{};

    const TmaSource<Band>& bands;
    int band;
    int line;
    Site site;

    TILEPIPE_DEVICE void start_tma(Tile tile, MbarPtr full, int /*rank*/) const {
      TILEPIPE_UNROLL
      for (int i = 0; i < Tile::kRows / Band::kRows; ++i)
        bands.at(line, 0, band + i, site).start_tma(Band{tile.ptr + i * Band::kSize}, full);
    }
    template <int Threads> constexpr void copy_by_threads(Tile /*tile*/, int /*thread*/) const {}
  };

  // The row is a multiple of 64, and the column of 128. Matrices lie above each other, each in
  // whole bands.
  constexpr Box at(int row, int col, Site site = Site::here()) const {
    return {bands, row / detail::Packing::kRows, col / kWeightStageCols * Band::kRows, site};
  }
  TILEPIPE_DEVICE void prefetch() const { bands.prefetch(); }
};

// Fills a tile of bf16 from a microscaled matrix, which the producer's threads multiply by its
// block scales. The tensor's scale is left to the epilogue.
template <MicroFormat Format, class Tile> struct WideningSource : MicroMatrix<const u8> {
  struct Box {
    static constexpr int kTmaBytes = 0;
    static constexpr Multicast kMulticast{};

    const MicroMatrix<const u8>& matrix;
    Coord origin;
    int batch;
    Site site;

    constexpr void start_tma(Tile /*tile*/, MbarPtr /*full*/, int /*rank*/) const {}
    template <int Threads> TILEPIPE_DEVICE void copy_by_threads(Tile tile, int thread) const {
      constexpr int kWidth = 16;
      constexpr int kRowThreads = Tile::kCols / kWidth;
      constexpr int kRoundRows = Threads / kRowThreads;
      static_assert(Tile::kRows % kRoundRows == 0 || Tile::kRows < kRoundRows,
                    "The producer's threads must divide the tile.");
      constexpr int kInFlight = detail::gcd(ceil_div(Tile::kRows, kRoundRows), 4);
      const int col = thread % kRowThreads * kWidth;
      TILEPIPE_NO_UNROLL
      for (int top = thread / kRowThreads; top < Tile::kRows; top += kInFlight * kRoundRows) {
        MicroPiece<Format, kWidth> pieces[kInFlight];
        TILEPIPE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          pieces[i] = matrix.fetch<Format, kWidth>(origin.row + top + i * kRoundRows,
                                                   origin.col + col, batch);
        }
        TILEPIPE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const auto halves =
              bit_cast<Vector<Vector<bf16, 8>, 2>>(pieces[i].template widen<bf16>());
          tile(top + i * kRoundRows, col, site).store(halves[0], site);
          tile(top + i * kRoundRows, col + 8, site).store(halves[1], site);
        }
      }
    }
  };

  // The tile from this row and column, counted in elements, of matrix `batch`.
  constexpr Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {*this, {row, col}, batch, site};
  }
  TILEPIPE_DEVICE void prefetch() const {}
};

}  // namespace tilepipe
