// Threads copy a tile out of a matrix that TMA cannot address, into pieces of 16 bytes along its
// rows. They load whole words, whatever the alignment and whichever dimension is adjacent.
//
//   TileCopy<bf16, 128, 64, 128>{matrix, origin, batch}.run(
//       thread, [&](Coord at, Vector<u32, 4> piece) { ... });
//
// What is outside the matrix reads as zero, and no byte outside it is touched.
#pragma once

#include <tilepipe/pipeline/load/global_matrix.h>
#include <tilepipe/runtime/isa/packed.h>

namespace tilepipe {

// One copy of a `Rows` x `Cols` tile, shared by `Threads` threads.
template <class T, int Rows, int Cols, int Threads> struct TileCopy {
  using Piece = Vector<u32, 4>;
  static constexpr int kPiece = 16 / sizeof(T);  // Elements in a piece.
  static constexpr int kWord = 4 / sizeof(T);    // Elements in a word.
  static_assert(Cols % kPiece == 0 && Rows % kWord == 0,
                "A tile is copied in whole pieces of 16 bytes, and whole words of rows.");

  const GlobalMatrix<const T>& matrix;
  Coord origin;  // The tile's first row and column in the matrix.
  int batch = 0;
  Site site = Site::here();

  // Each thread calls it, with its index below `Threads`. It calls `store(at, piece)` for each of
  // the thread's pieces, where `at` counts from the tile's corner.
  template <class Store> TILEPIPE_DEVICE void run(int thread, Store store) const {
    if (matrix.col_stride != 1 && matrix.row_stride == 1) return run_transposing(thread, store);
    run_along_rows(thread, store);
  }
  // The same for a matrix whose columns, or whose rows, are known to be adjacent.
  template <class Store> TILEPIPE_DEVICE void run_along_rows(int thread, Store store) const {
    copy<false, kWord == 1>(thread, store);
  }
  template <class Store> TILEPIPE_DEVICE void run_transposing(int thread, Store store) const {
    if constexpr (kWord > 1) {
      const u64 strides = static_cast<u64>(matrix.col_stride) * sizeof(T);
      if ((matrix(origin.row, 0, batch).address | strides) % 4 != 0)
        return copy<true, false>(thread, store);
    }
    copy<true, true>(thread, store);
  }

 private:
  // A thread's unit of work is one piece, or when transposing the pieces of one word of rows. It
  // comes from `kLines` runs of `kWords` adjacent words.
  template <bool Transposes> struct Unit {
    static constexpr int kRows = Transposes ? kWord : 1;
    static constexpr int kLines = Transposes ? kPiece : 1;
    static constexpr int kWords = Transposes ? 1 : 4;
    static constexpr int kCount = Rows / kRows * (Cols / kPiece);
    // When transposing, a warp takes 4 pieces by 8 words, so that both sides use whole sectors.
    static constexpr int kAbreast = Transposes ? detail::gcd(Cols / kPiece, 4) : Cols / kPiece;

    // Whether all of a thread's units are in the same columns.
    static constexpr bool kInColumn = kAbreast == Cols / kPiece && Threads % kAbreast == 0;

    static constexpr Coord place(int index) {
      const auto down = static_cast<u32>(index) / kAbreast;
      const u32 panel = kAbreast == Cols / kPiece ? 0 : down / (Rows / kRows);
      return {static_cast<int>(down - panel * (Rows / kRows)) * kRows,
              static_cast<int>(panel * kAbreast + static_cast<u32>(index) % kAbreast) * kPiece};
    }
  };

  // Whether all the words that hold this part of the matrix are inside it.
  template <bool Transposes, bool Aligned> constexpr bool has_words(Coord at, Coord size) const {
    constexpr int kMargin = Aligned ? 0 : kWord;
    constexpr Coord kAround{Transposes ? kMargin : 0, Transposes ? 0 : kMargin};
    return (Transposes || matrix.col_stride == 1) && at.row >= kAround.row &&
           at.col >= kAround.col && at.row + size.row + kAround.row <= matrix.rows &&
           at.col + size.col + kAround.col <= matrix.cols;
  }

  template <bool Transposes, bool Aligned, class Store>
  TILEPIPE_DEVICE void copy(int thread, Store store) const {
    if (has_words<Transposes, Aligned>(origin, {Rows, Cols}))
      return copy_words<Transposes, Aligned, true>(thread, store);
    copy_words<Transposes, Aligned, false>(thread, store);
    copy_edges<Transposes, Aligned>(thread, store);
  }

  // Unless the tile is `Inner`, it leaves out the edges, and stores zeros for what is outside.
  template <bool Transposes, bool Aligned, bool Inner, class Store>
  TILEPIPE_DEVICE void copy_words(int thread, Store store) const {
    using Of = Unit<Transposes>;
    constexpr Coord kSize{Of::kRows, kPiece};
    constexpr int kLoads = Of::kWords + (Aligned ? 0 : 1);
    constexpr int kRounds = ceil_div(Of::kCount, Threads);
    constexpr int kRowsOfRound = Threads / Of::kAbreast * Of::kRows;
    // About 32 words of a thread are in flight.
    constexpr int kAtOnce = detail::gcd(kRounds, Transposes ? 32 / (kLoads * kPiece) : 4);
    TILEPIPE_NO_UNROLL
    for (int first = thread; first < Of::kCount; first += kAtOnce * Threads) {
      u32 words[kAtOnce][Of::kLines][kLoads] = {};
      u32 addresses[kAtOnce];
      const auto place = [&](int i) {
        return Of::kInColumn ? Of::place(first) + Coord{i * kRowsOfRound, 0}
                             : Of::place(first + i * Threads);
      };
      const u64 own = address_of(origin + Of::place(first));
      TILEPIPE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Coord at = origin + place(i);
        u64 address = Of::kInColumn ? own + i * kRowsOfRound * row_bytes() : address_of(at);
        addresses[i] = static_cast<u32>(address);
        if (!has_unit<Transposes>(first + i * Threads) ||
            !(Inner || has_words<Transposes, Aligned>(at, kSize)))
          continue;
        TILEPIPE_UNROLL
        for (int line = 0; line < Of::kLines; ++line, address += line_bytes()) {
          const GlobalPtr<const u32> from{Aligned ? address : address & ~u64{3}};
          TILEPIPE_UNROLL
          for (int j = 0; j < kLoads; ++j) words[i][line][j] = (from + j).load(site);
        }
      }
      TILEPIPE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (!has_unit<Transposes>(first + i * Threads) ||
            (!Inner && is_edge<Transposes, Aligned>(origin + place(i))))
          continue;
        if constexpr (!Aligned) shift(words[i], addresses[i]);
        TILEPIPE_UNROLL
        for (int row = 0; row < Of::kRows; ++row)
          store(place(i) + Coord{row, 0}, piece_of(words[i], row));
      }
    }
  }

  // Whether the unit there has some of the matrix, but no whole words.
  template <bool Transposes, bool Aligned> constexpr bool is_edge(Coord at) const {
    return at.row < matrix.rows && at.col < matrix.cols &&
           !has_words<Transposes, Aligned>(at, {Unit<Transposes>::kRows, kPiece});
  }

  // Element by element. Of a row that has words, only the first piece and the last two are edges.
  template <bool Transposes, bool Aligned, class Store>
  TILEPIPE_DEVICE void copy_edges(int thread, Store store) const {
    using Of = Unit<Transposes>;
    const bool only_ends =
        !Transposes && matrix.col_stride == 1 && min_of(origin.row, origin.col) >= 0;
    const int last = (matrix.cols - 1 - origin.col) & -kPiece;
    TILEPIPE_NO_UNROLL
    for (int index = thread; index < (only_ends ? 3 * Rows : Of::kCount); index += Threads) {
      const int end = index / Rows;
      const Coord to = only_ends ? Coord{index % Rows, end == 0 ? 0 : last - (end - 1) * kPiece}
                                 : Of::place(index);
      const Coord at = origin + to;
      if (only_ends && end > 0 && (to.col <= 0 || to.col >= Cols)) continue;
      if (!is_edge<Transposes, Aligned>(at)) continue;
      TILEPIPE_NO_UNROLL
      for (int row = 0; row < Of::kRows; ++row) {
        Vector<T, kPiece> values{};
        GlobalPtr<const T> from = matrix(at.row + row, at.col, batch);
        TILEPIPE_UNROLL
        for (int i = 0; i < kPiece; ++i, from = from + matrix.col_stride) {
          if (matrix.contains(at.row + row, at.col + i)) values[i] = from.load(site);
        }
        store(to + Coord{row, 0}, bit_cast<Piece>(values));
      }
    }
  }

  template <bool Transposes> static constexpr bool has_unit(int index) {
    return Unit<Transposes>::kCount % Threads == 0 || index < Unit<Transposes>::kCount;
  }
  constexpr u64 address_of(Coord at) const { return matrix(at.row, at.col, batch).address; }
  constexpr u64 row_bytes() const { return static_cast<u64>(matrix.row_stride) * sizeof(T); }
  constexpr u64 line_bytes() const { return static_cast<u64>(matrix.col_stride) * sizeof(T); }

  // Drops the bytes that each line's first word has before `address`.
  template <int Lines, int Loads>
  TILEPIPE_DEVICE void shift(u32 (&words)[Lines][Loads], u32 address) const {
    TILEPIPE_UNROLL
    for (int line = 0; line < Lines; ++line) {
      const u32 skipped = (address + (line & 3) * static_cast<u32>(line_bytes())) & 3;
      TILEPIPE_UNROLL
      for (int j = 0; j + 1 < Loads; ++j)
        words[line][j] = isa::prmt(words[line][j], words[line][j + 1], 0x3210 + skipped * 0x1111);
    }
  }

  // The piece of row `row` of a unit.
  template <int Lines, int Loads>
  TILEPIPE_DEVICE static Piece piece_of(const u32 (&words)[Lines][Loads], int row) {
    Piece piece;
    TILEPIPE_UNROLL
    for (int j = 0; j < 4; ++j) {
      if constexpr (Lines == 1) {
        piece[j] = words[0][j];
      } else if constexpr (kWord == 1) {
        piece[j] = words[j][0];
      } else if constexpr (kWord == 2) {
        piece[j] = isa::prmt(words[2 * j][0], words[2 * j + 1][0], row == 0 ? 0x5410 : 0x7632);
      } else {
        // Two rows share the first two steps.
        const u32 pairs = row < 2 ? 0x5140 : 0x7362;
        piece[j] = isa::prmt(isa::prmt(words[4 * j][0], words[4 * j + 1][0], pairs),
                             isa::prmt(words[4 * j + 2][0], words[4 * j + 3][0], pairs),
                             row % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
    return piece;
  }
};

}  // namespace tilepipe
