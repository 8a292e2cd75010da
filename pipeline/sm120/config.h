// What SM120's warp-level MMA is asked to do: the instruction, and how a block's warps share a
// tile.
//
//   constexpr EmitterConfig kPlain{.block_row_warps = 4, .warp_col_tiles = 64, .chunk = 128};
//   constexpr EmitterConfig kScaled = kPlain.with(BlockScaleMmaConfig::nvfp4());
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/layout.h>
#include <tilepipe/runtime/isa/operands.h>

namespace tilepipe {

// A constant of the host as a value in a kernel. nvcc keeps no device copy of a `static constexpr`
// member, so call its functions on `lift<kMember>()`.
template <auto Value> constexpr auto lift() { return Value; }

// One block-scaled mma.sync instruction. `BlockScaleMmaConfig{}` is NVFP4's.
struct BlockScaleMmaConfig {
  isa::MmaKind kind = isa::MmaKind::kMxf4nvf4;
  int atom_k = 64;         // The K of one issue.
  int scale_vec_size = 4;  // Scales of a row in one issue.
  int sf_vec_size = 16;    // Elements to a scale.
  DType scale_type = DType::kUe4m3;
  DType a_dtype_abbrv = DType::kE2m1;
  DType b_dtype_abbrv = DType::kE2m1;
  DType accum_dtype = DType::kF32;
  // The lanes whose scale register one issue reads.
  int active_sfa_threads = 16;
  int active_sfb_threads = 8;

  // The instruction's shape, as PTX spells it.
  constexpr const char* mma_prefix() const { return atom_k == 64 ? "m16n8k64" : "m16n8k32"; }

  // The instruction of each format.
  static constexpr BlockScaleMmaConfig nvfp4() { return {}; }
  static constexpr BlockScaleMmaConfig mxfp4() {
    return {isa::MmaKind::kMxf4, 64, 2, 32, DType::kUe8m0};
  }
  // Each operand is e4m3, e5m2 or e2m1.
  static constexpr BlockScaleMmaConfig mxfp8(DType a = DType::kE4m3, DType b = DType::kE4m3) {
    return {isa::MmaKind::kMxf8f6f4, 32, 1, 32, DType::kUe8m0, a, b};
  }

  // Whether it is one of the three above.
  constexpr bool exists() const {
    const auto fits_a_byte = [](DType type) {
      return type == DType::kE4m3 || type == DType::kE5m2 || type == DType::kE2m1;
    };
    return *this == nvfp4() || *this == mxfp4() ||
           (*this == mxfp8(a_dtype_abbrv, b_dtype_abbrv) && fits_a_byte(a_dtype_abbrv) &&
            fits_a_byte(b_dtype_abbrv));
  }

  friend constexpr bool operator==(const BlockScaleMmaConfig&,
                                   const BlockScaleMmaConfig&) = default;
};

// How a tile's scales lie in shared memory. A word is four scales of one row, the lowest K first.
enum class SfLayout : u8 {
  kRowMajor,                // [row][word]
  kBlockscaledChunkKMajor,  // [word][row % 32][row / 32]
};

// The layout of `rows` x `scales` one-byte scales. The chunk layout is `scale_factor_layout` for
// 128 rows, and for no other number.
constexpr Layout sf_tile_layout(SfLayout layout, int rows, int scales) {
  if (layout == SfLayout::kRowMajor) return Layout::row_major(rows, scales);
  if (layout != SfLayout::kBlockscaledChunkKMajor) {
    return Layout::failure(LayoutError::kBadArgument,
                           "A scale layout is kRowMajor or kBlockscaledChunkKMajor.");
  }
  if (rows % 32 != 0 || scales % 4 != 0) {
    return Layout::failure(
        LayoutError::kBadArgument,
        "The chunk layout has a multiple of 32 rows, and whole words of 4 scales.");
  }
  return Layout::tuple(Layout::tuple(Layout::leaf(32, rows / 8), Layout::leaf(rows / 32, 4)),
                       Layout::tuple(Layout::leaf(4, 1), Layout::leaf(scales / 4, i64{4} * rows)));
}

// How `mma` and `ldscale` read their scale tiles.
struct SfOptions {
  SfLayout sf_layout = SfLayout::kRowMajor;
  // Elements to a scale. Each must be the instruction's `sf_vec_size`, which 0 stands for.
  int sf_a_granularity_k = 0;
  int sf_b_granularity_k = 0;
};

// The arguments of `TensorCoreIntrinEmitterSM120`.
struct EmitterConfig {
  DType a_dtype = DType::kF16;
  DType b_dtype = DType::kF16;
  DType accum_dtype = DType::kF32;
  bool a_transposed = false;  // A is stored [K, M].
  bool b_transposed = false;  // B is stored [N, K].
  int block_row_warps = 2;
  int block_col_warps = 2;
  int warp_row_tiles = 8;  // Elements of each warp along M. It must be set, to a multiple of 16.
  int warp_col_tiles = 8;  // Along N, a multiple of 8.
  int chunk = 16;          // The K of a shared tile, for each set of warps.
  int reduce_k = 1;        // Sets of warps that split K.
  int num_elems_per_byte = 1;  // Not read: the element types say it.
  bool is_m_first = false;     // Consecutive warps advance along N, not M.
  bool is_blockscaled = false;
  isa::MmaKind kind = isa::MmaKind::kMxf4nvf4;
  int scale_vec_size = 4;
  DType stype = DType::kUe4m3;
  // For e2m1 beside fp8: the tile has a gap of 8 bytes after every 8, as TMA writes it with
  // `spread_nibbles`. That takes twice the room, and far fewer instructions to load.
  bool spread_fp4 = false;

  // This tiling with a block-scaled instruction, and both operands K-contiguous.
  constexpr EmitterConfig with(const BlockScaleMmaConfig& mma) const {
    EmitterConfig config = *this;
    config.a_dtype = mma.a_dtype_abbrv;
    config.b_dtype = mma.b_dtype_abbrv;
    config.accum_dtype = mma.accum_dtype;
    config.a_transposed = false;
    config.b_transposed = true;
    config.is_blockscaled = true;
    config.kind = mma.kind;
    config.scale_vec_size = mma.scale_vec_size;
    config.stype = mma.scale_type;
    return config;
  }

  // The block-scaled instruction that the fields ask for.
  constexpr BlockScaleMmaConfig instruction() const {
    const int atom_k = kind == isa::MmaKind::kMxf8f6f4 ? 32 : 64;
    return {kind,  atom_k,  scale_vec_size, atom_k / max_of(scale_vec_size, 1),
            stype, a_dtype, b_dtype,        accum_dtype};
  }

  // The atom.
  static constexpr int micro_size_m() { return 16; }
  constexpr int micro_size_n() const { return warp_col_tiles % 16 == 0 ? 16 : 8; }
  constexpr int micro_size_k() const {
    return is_blockscaled ? instruction().atom_k : 32 / size_of(a_dtype);
  }
  // Atoms of each warp.
  constexpr int warp_rows() const { return warp_row_tiles / micro_size_m(); }
  constexpr int warp_cols() const { return warp_col_tiles / micro_size_n(); }

  // The tile that all the warps cover.
  constexpr int tile_m() const { return block_row_warps * warp_row_tiles; }
  constexpr int tile_n() const { return block_col_warps * warp_col_tiles; }

  // Where a warp is in the grid of warps, as (warp_m, warp_n).
  constexpr Coord place_of(int warp) const {
    const auto index = static_cast<u32>(warp);
    const auto fast = static_cast<u32>(is_m_first ? block_col_warps : block_row_warps);
    const auto slow = static_cast<u32>(is_m_first ? block_row_warps : block_col_warps);
    const auto first = static_cast<int>(index % fast);
    const auto second = static_cast<int>(index / fast % slow);
    return is_m_first ? Coord{second, first} : Coord{first, second};
  }

  // Whether an mma.sync has these types and, if block-scaled, this kind of scales.
  constexpr bool has_instruction() const {
    if (is_blockscaled) return instruction().exists();
    const auto both_in = [&](DType one, DType other) {
      return (a_dtype == one || a_dtype == other) && (b_dtype == one || b_dtype == other);
    };
    if (both_in(DType::kI8, DType::kU8)) return accum_dtype == DType::kI32;
    if (both_in(DType::kF16, DType::kF16) || both_in(DType::kE4m3, DType::kE5m2)) {
      return accum_dtype == DType::kF32 || accum_dtype == DType::kF16;
    }
    return a_dtype == b_dtype && (a_dtype == DType::kBf16 || a_dtype == DType::kTf32) &&
           accum_dtype == DType::kF32;
  }
  // Whether a warp's tile is a positive multiple of 16 x 8.
  constexpr bool has_whole_atoms() const {
    return warp_row_tiles > 0 && warp_row_tiles % 16 == 0 && warp_col_tiles > 0 &&
           warp_col_tiles % 8 == 0;
  }

  friend constexpr bool operator==(const EmitterConfig&, const EmitterConfig&) = default;
};

}  // namespace tilepipe
