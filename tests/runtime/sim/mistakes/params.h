// What the kernels of this folder share. Each is correct unless its `Params` name a mistake. A
// comment `blame: NAME...` says that the report of those mistakes must hold the next line of code.
#pragma once

#include <string_view>

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::mistakes {

inline constexpr int kCols = 64;
inline constexpr int kInputRows = 512;
inline constexpr int kOutputRows = 128;
inline constexpr int kShortRows = 8;

// Small integers that are never zero, so sums are exact and a missing term shows.
constexpr int input(int index) {
  return 1 + static_cast<int>(static_cast<u32>(index) * 2654435761U >> 29);
}
constexpr int input(int row, int col) { return input(row * kCols + col); }

using Rows = SMemTileArray<bf16, Layout::row_major(16, kCols), 1>;
using ATiles = SMemTileArray<bf16, k_major<bf16>(64, kCols), 1>;
using BTiles = SMemTileArray<bf16, k_major<bf16>(8, kCols), 1>;
using OutTiles = SMemTileArray<float, Layout::row_major(64, kCols), 1>;
inline constexpr int kRowsBytes = Rows::storage_size;
inline constexpr ClusterShape kSquare{2, 2};

struct Params {
  // Views of the input.
  TmaSource<Rows::Tile> rows;
  TmaSource<Rows::Tile> short_rows;  // Of its first `kShortRows` rows.
  TmaSource<Rows::Tile, kSquare.along_m()> rows_along_m;
  TmaSource<Rows::Tile, kSquare.along_n()> rows_along_n;
  TmaSource<ATiles::Tile> a;
  TmaSource<BTiles::Tile> b;
  // Views of the output, which starts as zeros.
  TmaSink<OutTiles::Tile> sink;
  TmaSource<OutTiles::Tile> reload;

  GlobalPtr<const bf16> in;
  GlobalPtr<float> out;
  GlobalPtr<u32> flags;      // Zeros.
  GlobalPtr<u32> unwritten;  // As it was allocated.
  std::string_view mistake;

  bool makes(std::string_view name) const { return mistake == name; }
  float read(int index) const { return (in + index).load().to_float(); }
};

// A kernel hides what differs, and adds `run` and `expected(index of the output)`.
struct Defaults {
  using Params = mistakes::Params;
  struct Smem {};
  static constexpr BlockShape kShape{};
  static constexpr int kBlocks = 1;
};

}  // namespace tilepipe::mistakes
