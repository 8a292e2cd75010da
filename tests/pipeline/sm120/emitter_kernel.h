// One block multiplies one tile by any of the emitter's calls, and shows a warp's registers.
#pragma once

#include <tilepipe/pipeline/sm120/emitter.h>

namespace tilepipe::testing {

enum class Calls : u8 {
  kMma,  // With row-major scales, where there are scales.
  kMmaFromChunks,
  kSingleAtoms,
  kAliasesFromChunks,
  kFullTile,
  kFullTileFromAtoms,
};

// Of the first atoms of the first K block.
struct LaneRegisters {
  u32 a[4];
  u32 b[2];
  u32 sfa;
  u32 sfb;
  u32 c[4];  // After all the K blocks.
};

// The matrices are row-major, as the config says they are stored.
struct EmitterParams {
  GlobalPtr<const u8> a;
  GlobalPtr<const u8> b;
  GlobalPtr<const u8> sfa;
  GlobalPtr<const u8> sfb;
  GlobalPtr<float> c;  // [reduce_k, M, N]
  GlobalPtr<u32> registers;
  Calls calls;
};

constexpr int scales_of(const EmitterConfig& c) {
  return round_up(c.chunk * c.reduce_k / c.instruction().sf_vec_size, 4);
}
constexpr bool has_full_tile(const EmitterConfig& c) {
  return c.reduce_k == 1 &&
         (!c.is_blockscaled || (c.warp_row_tiles % 32 == 0 && c.warp_col_tiles % 32 == 0));
}
constexpr bool has_chunks(const EmitterConfig& c) {
  return c.is_blockscaled && c.tile_m() <= 128 && c.tile_n() <= 128;
}
constexpr bool has_stacked_atoms(const EmitterConfig& c) {
  return c.is_blockscaled && has_full_tile(c) && c.tile_n() > 128;
}

template <EmitterConfig C> struct EmitterProduct {
  using Emitter = TensorCoreIntrinEmitterSM120<C>;
  static constexpr int kM = C.tile_m();
  static constexpr int kN = C.tile_n();
  static constexpr int kChunk = C.chunk;
  static constexpr int kScales = scales_of(C);
  static constexpr SfLayout kChunks = SfLayout::kBlockscaledChunkKMajor;
  // The block's first warp stays out, so that the emitter's threads are not the block's.
  static constexpr BlockShape kShape{.threads = kWarpThreads + Emitter::kThreads};

  template <DType Type, int Rows, bool KMajor> struct Operand {
    using Element = detail::Select<Type == DType::kE2m1, e2m1x2,
                                   detail::Select<Type == DType::kI8, i8, FloatOf<Type>>>;
    static constexpr int kCols = C.chunk * C.reduce_k / (Type == DType::kE2m1 ? 2 : 1);
    static constexpr Layout kLayout =
        KMajor ? k_major<Element>(Rows, kCols, detail::gcd(kCols* size_of(Type), 128))
               : Layout::row_major(kCols, Rows);
    using Storage = typename SMemTileArray<Element, kLayout, 1>::Storage;
  };
  template <int Rows> struct Scales {
    static constexpr Layout kRowMajor = Layout::row_major(Rows, kScales);
    static constexpr Layout kCompact = sf_tile_layout(kChunks, round_up(Rows, 32), kScales);
    static constexpr Layout kAtoms = scale_factor_layout(round_up(Rows, 128), kScales);
    static constexpr Layout kWords = Layout::row_major(32 * kScales / 4, 4);
    typename SMemTileArray<u8, kRowMajor, 1>::Storage rows;
    typename SMemTileArray<u8, kCompact, 1>::Storage compact;
    typename SMemTileArray<u8, kAtoms, 1>::Storage atoms;
    typename SMemTileArray<u32, kWords, 1>::Storage words;

    TILEPIPE_DEVICE void fill(GlobalPtr<const u8> from) {
      copy(rows.view()[0], from, Rows);
      copy(compact.view()[0], from, Rows);
      if constexpr (has_stacked_atoms(C)) copy(atoms.view()[0], from, Rows);
      for (int i = isa::thread_index(); Rows <= 128 && i < Rows * kScales / 4;
           i += kShape.threads) {
        const int row = i / (kScales / 4);
        const int word = i % (kScales / 4);
        words.view()[0](word * 32 + row % 32, row / 32).store((from.as<u32>() + i).load());
      }
    }
  };

  using Params = EmitterParams;
  struct Smem {
    typename Operand<C.a_dtype, kM, !C.a_transposed>::Storage a;
    typename Operand<C.b_dtype, kN, C.b_transposed>::Storage b;
    Scales<kM> sfa;
    Scales<kN> sfb;
  };

  template <class Tile>
  TILEPIPE_DEVICE static void copy(Tile to, GlobalPtr<const u8> from, int rows = Tile::kRows) {
    for (int i = isa::thread_index(); i < rows * Tile::kCols; i += kShape.threads) {
      to(i / Tile::kCols, i % Tile::kCols).store((from.as<typename Tile::Element>() + i).load());
    }
  }

  TILEPIPE_DEVICE static void by_blocks(const Emitter& emitter, typename Emitter::Accumulator& c,
                                        const Params& p, Smem& smem, LaneRegisters& seen) {
    typename Emitter::FragmentsA a;
    typename Emitter::FragmentsB b;
    TILEPIPE_NO_UNROLL
    for (int ki = Emitter::kBlocks - 1; ki >= 0; --ki) {
      emitter.ldmatrix_a(a, smem.a.view()[0], ki, emitter.rk());
      emitter.ldmatrix_b(b, smem.b.view()[0], ki, emitter.rk());
      if constexpr (C.is_blockscaled) {
        add_scaled(emitter, a, b, c, ki, p.calls, smem, seen);
      } else {
        emitter.mma(a, b, c, ki);
      }
    }
    TILEPIPE_UNROLL
    for (int r = 0; r < 4; ++r) seen.a[r] = a.atoms[0][r];
    TILEPIPE_UNROLL
    for (int r = 0; r < 2; ++r) seen.b[r] = b.atoms[0][r];
  }

  TILEPIPE_DEVICE static void add_scaled(const Emitter& emitter,
                                         const typename Emitter::FragmentsA& a,
                                         const typename Emitter::FragmentsB& b,
                                         typename Emitter::Accumulator& c, int ki, Calls calls,
                                         Smem& smem, LaneRegisters& seen) {
    constexpr SfOptions kFromChunks{kChunks, C.instruction().sf_vec_size};
    constexpr int kRows = C.warp_rows();
    constexpr int kAtoms = kRows * C.warp_cols();
    const int k_start = emitter.rk() * kChunk;
    const auto sfa_rows = smem.sfa.rows.view()[0];
    const auto sfb_rows = smem.sfb.rows.view()[0];
    typename Emitter::ScalesA sfa{};
    typename Emitter::ScalesB sfb{};
    typename Emitter::ScalesB rep{};
    if (calls == Calls::kMma) emitter.mma(a, b, c, ki, sfa_rows, sfb_rows, k_start);
    if (calls == Calls::kSingleAtoms) {
      emitter.ldscale(sfa, sfb, rep, sfa_rows, sfb_rows, ki, k_start);
      TILEPIPE_UNROLL
      for (int n = 0; n < kAtoms; ++n) {
        emitter.mma_full_b_atom_with_prefetched_scales(a, b, c, sfa, sfb, rep, n % kRows,
                                                       n / kRows);
      }
    }
    if constexpr (has_chunks(C)) {
      const auto sfa_words = smem.sfa.words.view()[0];
      const auto sfb_words = smem.sfb.words.view()[0];
      if (calls == Calls::kMmaFromChunks) {
        emitter.template mma<kFromChunks>(a, b, c, ki, sfa_words, sfb_words, k_start);
      }
      if (calls == Calls::kAliasesFromChunks) {
        emitter.template ldscale_fragment<kFromChunks>(sfa, sfb, rep, sfa_words, sfb_words, ki,
                                                       k_start);
        TILEPIPE_UNROLL
        for (int n = 0; n < kAtoms; ++n) {
          emitter.mma_full_b_atom_with_scale_fragments(a, b, c, sfa, sfb, rep, n % kRows,
                                                       n / kRows);
        }
      }
    }
    seen.sfa = sfa.words[0];
    seen.sfb = sfb.words[0];
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    copy(smem.a.view()[0], p.a);
    copy(smem.b.view()[0], p.b);
    if constexpr (C.is_blockscaled) {
      smem.sfa.fill(p.sfa);
      smem.sfb.fill(p.sfb);
    }
    isa::sync_block();
    if (isa::warp_index() == 0) return;

    const Emitter emitter(isa::thread_index() - kWarpThreads);
    typename Emitter::Accumulator c;
    LaneRegisters seen{};
    c.clear();
    if (p.calls == Calls::kFullTileFromAtoms) {
      if constexpr (has_stacked_atoms(C)) {
        emitter.template mma_blockscaled_fulltile<kChunks>(smem.a.view()[0], smem.b.view()[0], c,
                                                           smem.sfa.atoms.view()[0],
                                                           smem.sfb.atoms.view()[0]);
      }
    } else if (p.calls != Calls::kFullTile) {
      by_blocks(emitter, c, p, smem, seen);
    } else if constexpr (has_full_tile(C) && C.is_blockscaled) {
      emitter.template mma_blockscaled_fulltile<kChunks>(smem.a.view()[0], smem.b.view()[0], c,
                                                         smem.sfa.compact.view()[0],
                                                         smem.sfb.compact.view()[0]);
    } else if constexpr (has_full_tile(C)) {
      emitter.mma_fulltile(smem.a.view()[0], smem.b.view()[0], c);
    }

    TILEPIPE_UNROLL
    for (int i = 0; i < Emitter::Accumulator::kElements; ++i) {
      const Coord at = c.coord(emitter.warp(), i);
      (p.c + ((emitter.rk() * kM + at.row) * kN + at.col)).store(as_float(c[i]));
      if (i < 4) seen.c[i] = bit_cast<u32>(as_float(c[i]));
    }
    constexpr int kWords = sizeof seen / 4;
    const auto words = bit_cast<Vector<u32, kWords>>(seen);
    if (emitter.warp() != 0) return;
    TILEPIPE_UNROLL
    for (int i = 0; i < kWords; ++i)
      (p.registers + (isa::lane_index() * kWords + i)).store(words[i]);
  }

  template <class T> TILEPIPE_DEVICE static float as_float(T value) {
    if constexpr (sizeof(T) == 2) {
      return isa::cvt<float>(value);
    } else {
      return static_cast<float>(value);
    }
  }
};

constexpr EmitterConfig tiling(int row_warps, int col_warps, int rows, int cols, int chunk) {
  return {.block_row_warps = row_warps,
          .block_col_warps = col_warps,
          .warp_row_tiles = rows,
          .warp_col_tiles = cols,
          .chunk = chunk};
}

inline constexpr EmitterConfig kNvFp4 =
    tiling(2, 2, 64, 32, 192).with(BlockScaleMmaConfig::nvfp4());
inline constexpr EmitterConfig kMxFp4 =
    tiling(1, 2, 32, 32, 256).with(BlockScaleMmaConfig::mxfp4());
inline constexpr EmitterConfig kMxFp8 =
    tiling(2, 1, 32, 32, 160).with(BlockScaleMmaConfig::mxfp8());
// A is stored [K, M] and B [K, N].
inline constexpr EmitterConfig kPlainF16{
    .a_transposed = true, .warp_row_tiles = 32, .warp_col_tiles = 16, .chunk = 48};

}  // namespace tilepipe::testing
