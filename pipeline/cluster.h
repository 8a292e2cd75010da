// The shape of a cluster of blocks, and which of them share a tile.
#pragma once

#include <tilepipe/layout/base.h>

namespace tilepipe {

// The blocks that want the same tile: `blocks` of them, `rank_stride` apart. Each fetches a slice
// of the tile's rows and sends it to all.
struct Multicast {
  int blocks = 1;
  int rank_stride = 1;

  constexpr int position(int rank) const {
    return static_cast<int>(static_cast<u32>(rank) / static_cast<u32>(rank_stride) %
                            static_cast<u32>(blocks));
  }
  constexpr u16 mask(int rank) const {
    u32 first_group = 0;
    for (int i = 0; i < blocks; ++i) first_group |= 1U << (i * rank_stride);
    return static_cast<u16>(first_group << (rank - position(rank) * rank_stride));
  }

  friend constexpr bool operator==(Multicast, Multicast) = default;
};

// Blocks along the rows (m) and the columns (n) of an output, and along K. Ranks count in that
// order.
struct ClusterShape {
  int m = 1;
  int n = 1;
  int k = 1;

  constexpr int size() const { return m * n * k; }
  // Which slice of K a block takes. Only the blocks of one slice share tiles.
  constexpr int slice(int rank) const { return k == 1 ? 0 : Multicast{k, m * n}.position(rank); }
  // Blocks above each other need the same tile of B, and blocks side by side the same tile of A.
  constexpr Multicast along_m() const { return {m, 1}; }
  constexpr Multicast along_n() const { return {n, n == 1 ? 1 : m}; }

  // The blocks that write into one block's stages: those of its column and its row, itself once.
  constexpr int peers() const { return m + n - 1; }
  constexpr int peer(int rank, int index) const {
    const int first = slice(rank) * m * n;
    if (m == 1 || n == 1) return first + index;
    const int row = along_m().position(rank);
    const int col = along_n().position(rank);
    if (index < m) return first + col * m + index;
    return first + (index - m < col ? index - m : index - m + 1) * m + row;
  }
  constexpr int rank_of_block(int block) const {
    return static_cast<int>(static_cast<u32>(block) % static_cast<u32>(size()));
  }

  friend constexpr bool operator==(ClusterShape, ClusterShape) = default;
};

}  // namespace tilepipe
