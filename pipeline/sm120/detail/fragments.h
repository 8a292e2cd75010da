// How a warp moves operands and scales from shared tiles into the registers of mma.sync.
#pragma once

#include <tilepipe/layout/tile_layouts.h>
#include <tilepipe/pipeline/sm120/config.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/matrix.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe::detail {

template <class T> constexpr bool stores(DType type) {
  if constexpr (kSame<T, e2m1x2>) {
    return type == DType::kE2m1;
  } else {
    return kDTypeOf<T> == (type == DType::kE2m1 ? DType::kU8 : type);
  }
}

// Whether a tile is made of aligned runs of 16 bytes along one mode, which are ldmatrix's rows.
constexpr bool has_matrix_rows(const Layout& tile, int mode, int element_bytes) {
  const Layout along = coalesce(tile.mode(mode));
  const Layout across = coalesce(tile.mode(1 - mode));
  bool fits = along.stride[0] == 1 && along.shape[0] * element_bytes % 16 == 0 &&
              (tile.swizzle.bits == 0 || tile.swizzle.base >= 4);
  for (int i = 1; i < along.leaves; ++i) fits = fits && along.stride[i] * element_bytes % 16 == 0;
  for (int i = 0; i < across.leaves; ++i) fits = fits && across.stride[i] * element_bytes % 16 == 0;
  return fits;
}

// Four e2m1 values, each into bits 2 to 5 of a byte, where the 8-bit instruction reads it.
constexpr u32 spread_e2m1(u32 nibbles) {
  const u32 pairs = (nibbles | nibbles << 8) & 0x00ff00ff;
  return ((pairs | pairs << 4) & 0x0f0f0f0f) << 2;
}

// One operand of an emitter. An atom is 2 or 4 matrices of 8 rows by half a K block, a register
// each.
template <EmitterConfig C, bool IsA> struct OperandFragments {
  static constexpr DType kType = IsA ? C.a_dtype : C.b_dtype;
  static constexpr bool kStoredKMajor = IsA ? !C.a_transposed : C.b_transposed;
  static constexpr int kAtomRows = IsA ? C.micro_size_m() : C.micro_size_n();
  static constexpr int kAtoms = IsA ? C.warp_rows() : C.warp_cols();
  static constexpr int kTileRows = IsA ? C.tile_m() : C.tile_n();
  static constexpr bool kSpread = kType == DType::kE2m1 && C.spread_fp4;
  static_assert(!kSpread || C.micro_size_k() == 32, "Only fp4 beside fp8 is spread.");
  static constexpr int kPacking = kType == DType::kE2m1 && !kSpread ? 2 : 1;
  static constexpr int kBlockK = C.micro_size_k();
  static constexpr int kMatrices = kAtomRows / 4;
  static constexpr int kHalfCols = kBlockK / 2 / kPacking;  // In stored values.
  static constexpr bool kWidened = kPacking == 2 && kBlockK == 32;

  Vector<u32, kMatrices> atoms[kAtoms];

  // The K block from element `k`, for the warp that is `place`th along this operand.
  template <class T, Layout L>
  TILEPIPE_DEVICE void load(TensorView<SharedPtr<T>, L> tile, int place, int k, Site site) {
    static_assert(stores<Mutable<T>>(kType),
                  "The tile's elements are not the emitter's: give it the same type, with e2m1 "
                  "packed as e2m1x2 or u8.");
    static_assert(
        kStoredKMajor || kType != DType::kE2m1,
        "4-bit data must be K-contiguous: set a_transposed = false and b_transposed = true.");
    if constexpr (kStoredKMajor) {
      load_k_major(tile, place, k, site);
    } else {
      load_k_major(tile.transposed(), place, k, site);
    }
  }

 private:
  // A's registers go down the rows first, and B's along K.
  static constexpr Coord matrix_at(int matrix) {
    const int low = matrix & 1;
    const int high = matrix >> 1 & (kMatrices / 2 - 1);
    return IsA ? Coord{8 * low, kHalfCols * high} : Coord{8 * high, kHalfCols * low};
  }

  template <class Tile> TILEPIPE_DEVICE void load_k_major(Tile tile, int place, int k, Site site) {
    static_assert(
        Tile::kRows >= kTileRows && Tile::kCols * kPacking >= max_of(C.chunk * C.reduce_k, kBlockK),
        "The tile is smaller than the emitter's warps and chunk: check its shape, and "
        "a_transposed and b_transposed.");
    constexpr int kBytes = sizeof(typename Tile::Element);
    constexpr bool kAlongK = has_matrix_rows(Tile::kLayout, 1, kBytes);
    constexpr bool kAlongRows = kBytes == 2 && has_matrix_rows(Tile::kLayout, 0, kBytes);
    const int lane = isa::lane_index();
    // Atoms that are whole periods of the swizzle apart take one swizzle between them.
    constexpr Layout kDown = coalesce(Tile::kLayout.mode(0));
    constexpr int kAtomStride = kDown.stride[0] * kAtomRows;
    constexpr bool kRepeats =
        kDown.leaves == 1 && kAtomStride * kBytes % Tile::kLayout.swizzle.period() == 0;
    [[maybe_unused]] const auto row_of = [&](Coord at, int atom) {
      const int row = at.row + (lane & 7);
      return kRepeats ? tile(row - atom * kAtomRows, at.col, site) + atom * kAtomStride
                      : tile(row, at.col, site);
    };
    TILEPIPE_UNROLL
    for (int i = 0; i < kAtoms; ++i) {
      const Coord origin{(place * kAtoms + i) * kAtomRows, k / kPacking};
      const Coord at = origin + matrix_at(lane >> 3);
      if constexpr (kSpread) {
        static_assert(kAlongK, "Spread fp4 needs rows of whole 16-byte pieces.");
        atoms[i] = isa::ldmatrix_nibbles<kMatrices>(row_of(at, i), site);
        TILEPIPE_UNROLL
        for (int m = 0; m < kMatrices; ++m) atoms[i][m] <<= 2;
      } else if constexpr (kAlongK && !kWidened) {
        atoms[i] = isa::ldmatrix<kMatrices>(row_of(at, i), site);
      } else if constexpr (kAlongRows) {
        atoms[i] = isa::ldmatrix<kMatrices, true>(tile(at.row, at.col + (lane & 7), site), site);
      } else {
        TILEPIPE_UNROLL
        for (int m = 0; m < kMatrices; ++m) {
          const Coord own{lane >> 2, (lane & 3) * (kHalfCols / 4)};
          atoms[i][m] = gather<kAlongK>(tile, origin + matrix_at(m) + own, site);
        }
      }
    }
  }

  // One register, where ldmatrix cannot make it.
  template <bool Adjacent, class Tile>
  TILEPIPE_DEVICE static u32 gather(Tile tile, Coord at, Site site) {
    constexpr int kValues = kHalfCols / 4;
    Vector<Mutable<typename Tile::Element>, kValues> values;
    if constexpr (Adjacent) {
      values = tile(at.row, at.col, site).template load<kValues>(site);
    } else {
      TILEPIPE_UNROLL
      for (int i = 0; i < kValues; ++i) values[i] = tile(at.row, at.col + i, site).load(site);
    }
    if constexpr (kWidened) {
      return spread_e2m1(bit_cast<u16>(values));
    } else {
      return bit_cast<u32>(values);
    }
  }
};

// A scale tile as bytes, [row, scale], in the layout that a call names. A tile of u32 is plain
// words to be read that way; a tile of bytes has a layout of its own, which must agree. The chunk
// layout has `ChunkRows` rows, unless the tile is atoms of 128 rows, one below another.
template <DType Type, SfLayout Named, int ChunkRows, class T, Layout L>
constexpr auto scale_bytes(TensorView<SharedPtr<T>, L> tile) {
  using Tile = decltype(tile);
  static_assert(Named == SfLayout::kRowMajor || Named == SfLayout::kBlockscaledChunkKMajor,
                "A scale layout is kRowMajor or kBlockscaledChunkKMajor.");
  constexpr bool kWords = kSame<Mutable<T>, u32>;
  static_assert(
      kWords || stores<Mutable<T>>(Type) || kSame<Mutable<T>, u8>,
      "The scale tile's elements are not the emitter's: use its stype, u8, or u32 words.");
  constexpr bool kAtoms =
      !kWords && Named != SfLayout::kRowMajor &&
      equivalent(L, scale_factor_layout(round_up(Tile::kRows, 128), round_up(Tile::kCols, 4)));
  constexpr int kRows = Named == SfLayout::kRowMajor ? Tile::kRows : ChunkRows;
  constexpr int kBytes = Tile::kSize * static_cast<int>(sizeof(T));
  static_assert(
      Named == SfLayout::kRowMajor || kAtoms || kBytes % (4 * kRows) == 0,
      "The scale tile does not fit the chunk layout: it needs whole words for 128 rows, or "
      "in mma_blockscaled_fulltile for the tile's rows.");
  constexpr Layout kNamed = kAtoms ? L : sf_tile_layout(Named, kRows, kBytes / kRows);
  static_assert(equivalent(L, kWords ? Layout::row_major(Tile::kRows, Tile::kCols) : kNamed),
                "The scale tile is not laid out as sf_layout says: make it with sf_tile_layout, or "
                "as row-major u32 words.");
  return TensorView<SharedPtr<const u8>, kNamed>{tile.ptr.template as<u8>()};
}

// A row's `Count` scales of one K block, in the low bytes. So every byte id can be 0, the only one
// that published kernels use.
template <int Count> TILEPIPE_DEVICE u32 load_scales(SharedPtr<const u8> first, Site site) {
  using Bits = Select<Count == 4, u32, Select<Count == 2, u16, u8>>;
  return first.as<Bits>().load(site);
}

// The same for each of a list of rows, from scale `first` on.
template <int Count, int Words, class Tile, class Rows>
TILEPIPE_DEVICE void load_scales(u32 (&words)[Words], Tile bytes, const Rows& rows, int first,
                                 Site site) {
  TILEPIPE_UNROLL
  for (int w = 0; w < Words; ++w) words[w] = load_scales<Count>(bytes(rows[w], first, site), site);
}

}  // namespace tilepipe::detail
