// Tiles in registers, laid out as tensor cores want them.
//
//   RegisterTile<float, 128> accumulator;                        // 64 x 128 over a warpgroup
//   RegisterTile<bf16, 128> packed = convert<bf16>(accumulator);  // An output, or the next MMA's A
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/fragments.h>
#include <tilepipe/runtime/isa/cvt.h>
#include <tilepipe/runtime/isa/packed.h>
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

template <int Cols> struct Product;

// The right side of `tile = 0`. Numbers go by value throughout, since nvcc lets no kernel refer to
// a constant at namespace scope.
struct SitedNumber {
  float value;
  Site site;

  // NOLINTNEXTLINE(google-explicit-constructor): callers write a plain number.
  constexpr SitedNumber(float number, Site at = Site::here()) : value(number), site(at) {}
};

// The right side of `tile = {}`.
struct Cleared {
  struct Only {};
  Site site;

  // NOLINTNEXTLINE(google-explicit-constructor): callers write `{}`.
  constexpr Cleared(Only /*unused*/ = {}, Site at = Site::here()) : site(at) {}
};

// An element that is no f32 as the nearest f32, and back.
template <class T> TILEPIPE_DEVICE Vector<float, 2> widened(Vector<T, 2> pair) {
  if constexpr (!is_float(kDTypeOf<T>) || kSame<T, float>) {
    return {{static_cast<float>(pair[0]), static_cast<float>(pair[1])}};
  } else if constexpr (sizeof(T) == 1) {
    return widened(isa::cvt<f16>(pair));
  } else {
    return {{isa::cvt<float>(pair[0]), isa::cvt<float>(pair[1])}};
  }
}
template <class T> TILEPIPE_DEVICE Vector<T, 2> narrowed(Vector<float, 2> pair) {
  if constexpr (kSame<T, u8>) {
    const auto clamped = [](float x) {
      return static_cast<u8>(min_of(max_of(isa::cvt_to_integer<i32>(x), 0), 255));
    };
    return {{clamped(pair[0]), clamped(pair[1])}};
  } else if constexpr (!is_float(kDTypeOf<T>)) {
    return {{isa::cvt_to_integer<T>(pair[0]), isa::cvt_to_integer<T>(pair[1])}};
  } else {
    return isa::cvt<T>(pair[0], pair[1]);
  }
}

// The four lanes of a row hold 16 of its bytes, each either its two pairs of an accumulator or four
// neighbours of an operand. This takes a lane's word from one form to the other.
template <bool ToOperand> TILEPIPE_DEVICE u32 exchange_bytes(u32 word, Site site) {
  const int lane = isa::lane_index();
  const int first = (lane & ~3) + (ToOperand ? (lane & 1) * 2 : (lane >> 1 & 1));
  const u32 low = isa::shfl(word, first, site);
  const u32 high = isa::shfl(word, first + (ToOperand ? 1 : 2), site);
  return isa::prmt(low, high, (lane & (ToOperand ? 2 : 1)) != 0 ? 0x7632 : 0x5410);
}

template <class T>
inline constexpr bool kByteOperand =
    kSame<T, e4m3> || kSame<T, e5m2> || kSame<T, i8> || kSame<T, u8>;

}  // namespace detail

// The tiles declare their assignments but no constructor, so that they stay aggregates.
TILEPIPE_HOST_PRAGMA(GCC diagnostic push)
TILEPIPE_HOST_PRAGMA(GCC diagnostic ignored "-Wdeprecated-copy")

// 16 rows for each warp, by `Cols`, in `accumulator_layout`. A tile of 8-bit elements is an MMA's
// operand, in `byte_operand_layout`. A new tile holds nothing defined: assign to it, or let an MMA
// replace it. register_math.h has the arithmetic.
template <class T, int Cols> struct RegisterTile {
  static_assert(Cols >= 8 && Cols % 8 == 0, "A register tile has a multiple of 8 columns.");
  static_assert(detail::kSame<T, float> || detail::kSame<T, i32> || sizeof(T) == 2 ||
                    detail::kByteOperand<T>,
                "A register tile holds f32, i32, bf16, f16, e4m3, e5m2, i8 or u8.");
  static_assert(sizeof(T) > 1 || Cols % 32 == 0,
                "An 8-bit register tile has a multiple of 32 columns.");
  using Element = T;
  static constexpr int kCols = Cols;
  static constexpr int kPairs = Cols / 4;
  static constexpr int kElements = Cols / 2;  // Of each thread.
  static constexpr bool kPacked = sizeof(T) < 4;
  static constexpr bool kFloat = detail::kSame<T, float>;

  isa::Registers<detail::Select<kFloat, float, u32>, kElements* static_cast<int>(sizeof(T)) / 4>
      registers;

  // Takes another tile, a product of tiles, a number for every element, or `{}` for zeros.
  // NOLINTBEGIN(misc-unconventional-assign-operator,cppcoreguidelines-c-copy-assignment-signature)
  TILEPIPE_DEVICE RegisterTile& operator=(detail::Sited<RegisterTile> other) {
    registers.assign(other.value.registers, other.site);
    return *this;
  }
  template <int N>
  TILEPIPE_DEVICE RegisterTile& operator=(const detail::Product<N>& product)
    requires(kFloat && N == Cols)
  {
    registers.assign(RegisterTile(product).registers, product.site);
    return *this;
  }
  TILEPIPE_DEVICE RegisterTile& operator=(detail::SitedNumber number)
    requires(kFloat)
  {
    TILEPIPE_UNROLL
    for (int i = 0; i < kElements; ++i) registers[{i, number.site}] = number.value;
    return *this;
  }
  TILEPIPE_DEVICE RegisterTile& operator=(detail::Cleared cleared) {
    TILEPIPE_UNROLL
    for (int i = 0; i < decltype(registers)::kCount; ++i) registers[{i, cleared.site}] = 0;
    return *this;
  }
  // NOLINTEND(misc-unconventional-assign-operator,cppcoreguidelines-c-copy-assignment-signature)
  // Never chosen: it keeps the compiler from making one that knows no line.
  RegisterTile& operator=(const RegisterTile&)
    requires(Cols < 0)
  = default;

  // Where this thread's element is among its warp's 16 rows.
  TILEPIPE_DEVICE static Coord coord(int element) {
    if constexpr (sizeof(T) == 1) return byte_operand_coord(isa::lane_index(), element);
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

  // An element as the nearest f32.
  TILEPIPE_DEVICE float get(int element, Site site = Site::here()) const {
    if constexpr (kPacked) {
      return detail::widened(pair<T>(element / 2, site))[element % 2];
    } else {
      return static_cast<float>(bit_cast<T>(registers[{element, site}]));
    }
  }

  // Elements 2p and 2p + 1 as `To`.
  template <class To> TILEPIPE_DEVICE Vector<To, 2> pair(int p, Site site = Site::here()) const {
    if constexpr (kPacked) {
      static_assert(detail::kSame<To, T>, "A 16-bit register tile keeps its type.");
      constexpr int kInRegister = 2 / sizeof(T);
      return bit_cast<Vector<Vector<To, 2>, kInRegister>>(
          registers[{p / kInRegister, site}])[p % kInRegister];
    } else if constexpr (detail::kSame<To, i32>) {
      static_assert(!kFloat, "Only integer sums with no step after them can be stored as i32.");
      return {
          {bit_cast<i32>(registers[{2 * p, site}]), bit_cast<i32>(registers[{2 * p + 1, site}])}};
    } else {
      return isa::cvt<To>(get(2 * p, site), get(2 * p + 1, site));
    }
  }
};

// Rounds to nearest even, and clamps to the range of an 8-bit or integer type. To or from 8 bits it
// shuffles, so the whole warp calls it.
template <class To, class From, int Cols>
TILEPIPE_DEVICE RegisterTile<To, Cols> convert(const RegisterTile<From, Cols>& from,
                                               Site site = Site::here()) {
  RegisterTile<To, Cols> to;
  if constexpr (detail::kSame<To, From>) {
    to.registers.assign(from.registers, site);
  } else if constexpr (sizeof(From) == 1) {
    RegisterTile<float, Cols> wide;
    TILEPIPE_UNROLL
    for (int r = 0; r < Cols / 8; ++r) {
      const auto pairs = bit_cast<Vector<Vector<From, 2>, 2>>(
          detail::exchange_bytes<false>(from.registers[{r, site}], site));
      TILEPIPE_UNROLL
      for (int i = 0; i < 4; ++i)
        wide[AccumulatorMap::value_at(r % 2, r / 2 * 2 + i / 2, i % 2)] =
            detail::widened(pairs[i / 2])[i % 2];
    }
    to = convert<To>(wide, site);
  } else {
    const auto pair = [&](int first) {
      return detail::narrowed<To>({{from.get(first, site), from.get(first + 1, site)}});
    };
    TILEPIPE_UNROLL
    for (int r = 0; r < decltype(to.registers)::kCount; ++r) {
      if constexpr (sizeof(To) == 1) {
        const int first = AccumulatorMap::value_at(r % 2, r / 2 * 2);
        const Vector<Vector<To, 2>, 2> pairs{
            {pair(first), pair(first + AccumulatorMap::kValuesPerGroup)}};
        to.registers[r] = detail::exchange_bytes<true>(bit_cast<u32>(pairs), site);
      } else if constexpr (sizeof(To) == 2) {
        to.registers[r] = bit_cast<u32>(pair(2 * r));
      } else {
        to.registers[r] = pair(r & ~1)[r % 2];
      }
    }
  }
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

  // Takes another tile, or `{}` for zeros.
  // NOLINTBEGIN(misc-unconventional-assign-operator,cppcoreguidelines-c-copy-assignment-signature)
  TILEPIPE_DEVICE WarpgroupTile& operator=(detail::Sited<WarpgroupTile> other) {
    TILEPIPE_UNROLL
    for (int i = 0; i < kChunks; ++i)
      chunks[i].registers.assign(other.value.chunks[i].registers, other.site);
    return *this;
  }
  TILEPIPE_DEVICE WarpgroupTile& operator=(detail::Cleared cleared) {
    TILEPIPE_UNROLL
    for (Chunk& chunk : chunks) chunk = cleared;
    return *this;
  }
  // NOLINTEND(misc-unconventional-assign-operator,cppcoreguidelines-c-copy-assignment-signature)
  WarpgroupTile& operator=(const WarpgroupTile&)
    requires(Cols < 0)
  = default;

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

TILEPIPE_HOST_PRAGMA(GCC diagnostic pop)

}  // namespace tilepipe
