// Tiles in registers, laid out as tensor cores want them.
//
//   RegisterTile<float, 128> accumulator;                        // 64 x 128 over a warpgroup
//   RegisterTile<bf16, 128> packed = convert<bf16>(accumulator);  // An output, or the next MMA's A
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/fragments.h>
#include <tilepipe/runtime/isa/cvt.h>
#include <tilepipe/runtime/isa/registers.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {

inline constexpr int kWarpRows = 16;
inline constexpr int kWarpgroupRows = 64;

namespace detail {

// Calls `visit(i)` for each. In place of a loop under TILEPIPE_UNROLL around others of that kind,
// which NVVM takes much longer to unroll.
template <int... I, class F> TILEPIPE_DEVICE void for_each_of(Indices<I...> /*all*/, F visit) {
  (visit(I), ...);
}

}  // namespace detail

// 16 rows for each warp, by `Cols`, in `accumulator_layout`.
template <class T, int Cols> struct RegisterTile {
  static_assert(Cols >= 8 && Cols % 8 == 0, "A register tile has a multiple of 8 columns.");
  static_assert(detail::kSame<T, float> || detail::kSame<T, i32> || sizeof(T) == 2,
                "A register tile holds f32, i32, bf16 or f16.");
  using Element = T;
  static constexpr int kCols = Cols;
  static constexpr int kPairs = Cols / 4;
  static constexpr int kElements = Cols / 2;  // Of each thread.
  static constexpr bool kPacked = sizeof(T) == 2;
  static constexpr bool kFloat = detail::kSame<T, float>;

  isa::Registers<detail::Select<kFloat, float, u32>, kPacked ? kPairs : kElements> registers;

  // Where this thread's element is among its warp's 16 rows.
  TILEPIPE_DEVICE static Coord coord(int element) {
    return AccumulatorMap::coord(isa::lane_index(), element);
  }

  TILEPIPE_DEVICE float& operator[](SitedIndex element)
    requires(kFloat)
  {
    return registers[element];
  }
  TILEPIPE_DEVICE float operator[](SitedIndex element) const
    requires(kFloat)
  {
    return registers[element];
  }

  // An element of f32 or i32, as the nearest f32.
  TILEPIPE_DEVICE float get(int element, Site site = Site::here()) const
    requires(!kPacked)
  {
    return static_cast<float>(bit_cast<T>(registers[{element, site}]));
  }

  // Elements 2p and 2p + 1 as `To`.
  template <class To> TILEPIPE_DEVICE Vector<To, 2> pair(int p, Site site = Site::here()) const {
    if constexpr (kPacked) {
      static_assert(detail::kSame<To, T>, "A 16-bit register tile keeps its type.");
      return bit_cast<Vector<To, 2>>(registers[{p, site}]);
    } else if constexpr (detail::kSame<To, i32>) {
      static_assert(!kFloat, "Only integer sums with no step after them can be stored as i32.");
      return {
          {bit_cast<i32>(registers[{2 * p, site}]), bit_cast<i32>(registers[{2 * p + 1, site}])}};
    } else {
      return isa::cvt<To>(get(2 * p, site), get(2 * p + 1, site));
    }
  }
};

// Rounds to nearest even.
template <class To, class From, int Cols>
TILEPIPE_DEVICE RegisterTile<To, Cols> convert(const RegisterTile<From, Cols>& from,
                                               Site site = Site::here()) {
  static_assert(sizeof(To) == 2, "A register tile converts to bf16 or f16.");
  RegisterTile<To, Cols> to;
  TILEPIPE_UNROLL
  for (int p = 0; p < Cols / 4; ++p)
    to.registers[p] = bit_cast<u32>(from.template pair<To>(p, site));
  return to;
}

// A warpgroup's `Rows` x `Cols` share of a block's tile, as chunks that one MMA each produces.
// The warpgroups of a role lie above each other.
template <class T, int Rows, int Cols, int ChunkCols = Cols> struct WarpgroupTile {
  static_assert(Rows > 0 && Rows % kWarpgroupRows == 0 && Cols % ChunkCols == 0,
                "The tile does not fit its MMA: give each warpgroup a multiple of 64 rows, and "
                "whole chunks of columns.");
  using Chunk = RegisterTile<T, ChunkCols>;
  template <class U> using As = WarpgroupTile<U, Rows, Cols, ChunkCols>;
  static constexpr int kRows = Rows;
  static constexpr int kCols = Cols;
  static constexpr int kChunksPerRow = Cols / ChunkCols;
  static constexpr int kChunks = Rows / kWarpgroupRows * kChunksPerRow;

  Chunk chunks[kChunks];

  // An element of 64 rows, numbered as if their chunks were one register tile.
  TILEPIPE_DEVICE float& at(int row_block, int element) {
    return chunks[row_block * kChunksPerRow + element / Chunk::kElements]
                 [element % Chunk::kElements];
  }
  TILEPIPE_DEVICE float at(int row_block, int element) const {
    return chunks[row_block * kChunksPerRow + element / Chunk::kElements]
                 [element % Chunk::kElements];
  }

  // Where warp `warp` of the role has its 16 rows of a chunk, within the block's tile.
  static constexpr Coord origin(int warp, int chunk) {
    return {(warp >> 2) * Rows + chunk / kChunksPerRow * kWarpgroupRows + (warp & 3) * kWarpRows,
            chunk % kChunksPerRow * ChunkCols};
  }
};

}  // namespace tilepipe
