// `TensorCoreIntrinEmitterSM120`: one warp's loads and mma.sync instructions, plain or
// block-scaled.
//
//   using Emitter = TensorCoreIntrinEmitterSM120<kConfig>;
//   const Emitter emitter;
//   Emitter::FragmentsA a;  Emitter::FragmentsB b;  Emitter::Accumulator c;
//   c.clear();
//   for (int ki = 0; ki < Emitter::kBlocks; ++ki) {
//     emitter.ldmatrix_a(a, a_tile, ki);
//     emitter.ldmatrix_b(b, b_tile, ki);
//     emitter.mma(a, b, c, ki, sfa_tile, sfb_tile);
//   }
//
// A whole warp makes each call, and no call clears C or synchronises. Tiles are in shared memory.
#pragma once

#include <tilepipe/pipeline/sm120/accumulator.h>
#include <tilepipe/pipeline/sm120/block_scale_tile.h>
#include <tilepipe/pipeline/sm120/detail/fragments.h>
#include <tilepipe/runtime/isa/mma.h>

namespace tilepipe {

// Each of its `kThreads` threads makes one.
template <EmitterConfig C> class TensorCoreIntrinEmitterSM120 {
  static_assert(!C.is_blockscaled || C.has_instruction(),
                "No block-scaled instruction has this kind, scale_vec_size, stype and these types: "
                "use with() and one of BlockScaleMmaConfig's nvfp4, mxfp4 and mxfp8.");
  static_assert(
      C.is_blockscaled || C.has_instruction(),
      "No plain mma.sync has these types: use f16, bf16, tf32 or fp8 with f32 sums, f16 or "
      "fp8 with f16 sums, or 8-bit integers with i32 sums.");
  static_assert(C.has_whole_atoms(),
                "warp_row_tiles must be a positive multiple of 16, and warp_col_tiles of 8.");
  static_assert(C.block_row_warps > 0 && C.block_col_warps > 0 && C.reduce_k > 0,
                "block_row_warps, block_col_warps and reduce_k start at 1.");

  static constexpr SfLayout kChunks = SfLayout::kBlockscaledChunkKMajor;
  static constexpr bool kScaled = C.is_blockscaled;
  static constexpr int kRows = C.warp_rows();
  static constexpr int kCols = C.warp_cols();
  static constexpr int kHalves = C.micro_size_n() / 8;
  static constexpr int kBlockK = C.micro_size_k();
  static constexpr int kChunk = C.chunk;
  static constexpr int kScales = C.scale_vec_size;
  static constexpr int kSetWarps = C.block_row_warps * C.block_col_warps;
  static constexpr isa::MmaOp kOp{.d = C.accum_dtype,
                                  .a = C.a_dtype,
                                  .b = C.b_dtype,
                                  .k = kBlockK,
                                  .kind = kScaled ? C.kind : isa::MmaKind::kPlain,
                                  .scale = kScaled ? C.stype : DType::kUe8m0};

 public:
  static constexpr EmitterConfig kConfig = C;
  static constexpr int kThreads = kSetWarps * C.reduce_k * kWarpThreads;
  static constexpr int kBlocks = kChunk / kBlockK;  // K blocks of a chunk.

  // The registers of one K block. Fragments have `atoms[i][register]`.
  using FragmentsA = detail::OperandFragments<C, true>;
  using FragmentsB = detail::OperandFragments<C, false>;
  struct ScalesA {
    u32 words[kRows];
  };
  struct ScalesB {
    u32 words[kCols];
  };
  using Accumulator = WarpAccumulator<C>;
  // All that one K block's MMAs read. A compact scale word covers 32 rows; see `scale_rows`.
  struct Package {
    FragmentsA a;
    FragmentsB b;
    u32 sfa[ceil_div(C.warp_row_tiles, 32)];
    u32 sfb[ceil_div(C.warp_col_tiles, 32)];
  };

  // `thread_var` counts from the first thread of the emitter's warps.
  TILEPIPE_DEVICE explicit TensorCoreIntrinEmitterSM120(int thread_var = isa::thread_index(),
                                                        Site site = Site::here())
      : warp_(thread_var >> 5) {
    isa::require_inside(thread_var >= 0 && thread_var < kThreads,
                        "the thread is outside the emitter's warps", site);
    isa::require((thread_var & 31) == isa::lane_index(),
                 "thread_var puts the thread in another lane than its own", site);
  }

  // This warp's index among the emitter's, and its row and column in their grid.
  constexpr int warp() const { return warp_; }
  constexpr int warp_m() const { return lift<C>().place_of(warp_).row; }
  constexpr int warp_n() const { return lift<C>().place_of(warp_).col; }
  // Which of the `reduce_k` sets this warp is in.
  constexpr int rk() const { return warp_ / kSetWarps; }

  // K block `ki` of chunk `rk`.
  template <class Tile>
  TILEPIPE_DEVICE void ldmatrix_a(FragmentsA& dst, Tile src, int ki, int rk = 0,
                                  Site site = Site::here()) const {
    dst.load(src, warp_m(), rk * kChunk + ki * kBlockK, site);
  }
  template <class Tile>
  TILEPIPE_DEVICE void ldmatrix_b(FragmentsB& dst, Tile src, int ki, int rk = 0,
                                  Site site = Site::here()) const {
    dst.load(src, warp_n(), rk * kChunk + ki * kBlockK, site);
  }

  // Adds one K block over all the warp's atoms, in plain mode.
  TILEPIPE_DEVICE void mma(const FragmentsA& a, const FragmentsB& b, Accumulator& c,
                           int /*k_inner*/ = 0, Site site = Site::here()) const {
    static_assert(!kScaled,
                  "A block-scaled emitter needs its scales: give mma both SFA_buf and SFB_buf.");
    TILEPIPE_UNROLL
    for (int n = 0; n < kRows * kCols * kHalves; ++n) {
      issue(a, b, c, {n / kHalves / kCols, n / kHalves % kCols, n % kHalves}, 0, 0, site);
    }
  }

  // The same with the scales of the K block at element `k_start`, plus `k_inner` blocks.
  template <SfOptions Options = SfOptions{}, class SFA, class SFB>
  TILEPIPE_DEVICE void mma(const FragmentsA& a, const FragmentsB& b, Accumulator& c, int k_inner,
                           SFA sfa_buf, SFB sfb_buf, int k_start = 0,
                           Site site = Site::here()) const {
    ScalesA sfa;
    ScalesB sfb;
    ScalesB sfb_rep{};
    ldscale<Options>(sfa, sfb, sfb_rep, sfa_buf, sfb_buf, k_inner, k_start, site);
    TILEPIPE_UNROLL
    for (int n = 0; n < kRows * kCols; ++n) {
      mma_full_b_atom_with_prefetched_scales(a, b, c, sfa, sfb, sfb_rep, n / kCols, n % kCols,
                                             site);
    }
  }
  template <SfOptions Options = SfOptions{}, class Ptr, Layout L>
  constexpr void mma(const FragmentsA& /*a*/, const FragmentsB& /*b*/, Accumulator& /*c*/,
                     int /*k_inner*/, TensorView<Ptr, L> /*alone*/) const {
    static_assert(detail::kNever<Ptr>, "Scales come in pairs: give mma SFA_buf and then SFB_buf.");
  }

  // A word for each atom, and in `sfb_rep` one for each B atom's second half if it has one.
  template <SfOptions Options = SfOptions{}, class SFA, class SFB>
  TILEPIPE_DEVICE void ldscale(ScalesA& sfa, ScalesB& sfb, ScalesB& sfb_rep, SFA sfa_buf,
                               SFB sfb_buf, int k_inner = 0, int k_start = 0,
                               Site site = Site::here()) const {
    check_scaled();
    constexpr int kGrain = C.instruction().sf_vec_size;
    static_assert((Options.sf_a_granularity_k == 0 || Options.sf_a_granularity_k == kGrain) &&
                      (Options.sf_b_granularity_k == 0 || Options.sf_b_granularity_k == kGrain),
                  "A scale's granularity is the instruction's: 16 for NVFP4, and 32 for MX.");
    const auto of_a = scale_tile<Options.sf_layout, 128, FragmentsA, 1>(sfa_buf);
    const auto of_b = scale_tile<Options.sf_layout, 128, FragmentsB, 1>(sfb_buf);
    const int first = (k_start / kBlockK + k_inner) * kScales;
    const auto load = [&](auto tile, int row) {
      return detail::load_scales<kScales>(tile(row + (isa::lane_index() >> 2), first, site), site);
    };
    TILEPIPE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      sfa.words[i] = load(of_a, (warp_m() * kRows + i) * 16 + (isa::lane_index() & 1) * 8);
    }
    TILEPIPE_UNROLL
    for (int j = 0; j < kCols; ++j) {
      const int row = (warp_n() * kCols + j) * kHalves * 8;
      sfb.words[j] = load(of_b, row);
      if constexpr (kHalves == 2) sfb_rep.words[j] = load(of_b, row + 8);
    }
  }
  // Another name for `ldscale`.
  template <SfOptions Options = SfOptions{}, class SFA, class SFB>
  TILEPIPE_DEVICE void ldscale_fragment(ScalesA& sfa, ScalesB& sfb, ScalesB& sfb_rep, SFA sfa_buf,
                                        SFB sfb_buf, int k_inner = 0, int k_start = 0,
                                        Site site = Site::here()) const {
    ldscale<Options>(sfa, sfb, sfb_rep, sfa_buf, sfb_buf, k_inner, k_start, site);
  }

  // Adds one atom, with what `ldscale` read. The indices must be constants once loops are unrolled.
  TILEPIPE_DEVICE void mma_full_b_atom_with_prefetched_scales(
      const FragmentsA& a, const FragmentsB& b, Accumulator& c, const ScalesA& sfa,
      const ScalesB& sfb, const ScalesB& sfb_rep, int inst_m_idx, int inst_n_idx,
      Site site = Site::here()) const {
    check_scaled();
    isa::require_inside(
        inst_m_idx >= 0 && inst_m_idx < kRows && inst_n_idx >= 0 && inst_n_idx < kCols,
        "the atom is outside the warp's tile", site);
    TILEPIPE_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      issue(a, b, c, {inst_m_idx, inst_n_idx, half}, sfa.words[inst_m_idx],
            half == 0 ? sfb.words[inst_n_idx] : sfb_rep.words[inst_n_idx], site);
    }
  }
  // Another name for the same.
  TILEPIPE_DEVICE void mma_full_b_atom_with_scale_fragments(const FragmentsA& a,
                                                            const FragmentsB& b, Accumulator& c,
                                                            const ScalesA& sfa, const ScalesB& sfb,
                                                            const ScalesB& sfb_rep, int inst_m_idx,
                                                            int inst_n_idx,
                                                            Site site = Site::here()) const {
    mma_full_b_atom_with_prefetched_scales(a, b, c, sfa, sfb, sfb_rep, inst_m_idx, inst_n_idx,
                                           site);
  }

  // The rows of A's tile and of B's whose scales this lane holds in word `word` of a package. They
  // are `compact_selector_scale_rows`, and wrap round in a warp's tile that is no multiple of 32.
  TILEPIPE_DEVICE Coord scale_rows(int word) const {
    const auto lane = static_cast<u32>(isa::lane_index());
    const auto row = [&](int place, u32 rows) {
      const u32 own = lane % 4 * 8 + lane / 4;
      return static_cast<int>(place * rows +
                              (rows % 32 == 0 ? own + 32 * word : (own + 32 * word) % rows));
    };
    return {row(warp_m(), C.warp_row_tiles), row(warp_n(), C.warp_col_tiles)};
  }

  // Adds one K block, in the order of `omma_sf_issue_schedule_per_warp`.
  TILEPIPE_DEVICE void mma(const Package& p, Accumulator& c, Site site = Site::here()) const {
    constexpr int kGroups = kCols * kHalves;
    constexpr detail::IssueOrder kOrder{ceil_div(kGroups, 2)};
    TILEPIPE_UNROLL
    for (int n = 0; n < kRows * round_up(kGroups, 2); ++n) {
      MmaIssue at = kOrder(n);
      const int group = 2 * at.mma_j + at.n8_half;
      at.mma_j = group / kHalves;
      at.n8_half = group % kHalves;
      if (group < kGroups)
        issue(p.a, p.b, c, at, kScaled ? p.sfa[at.sfa_word] : 0, kScaled ? p.sfb[at.sfb_word] : 0,
              site);
    }
  }

  // Adds a whole shared tile, by the tables of its `SM120BlockScaleTile`.
  template <SfLayout Named = SfLayout::kRowMajor, class A, class B, class SFA, class SFB>
  TILEPIPE_DEVICE void mma_blockscaled_fulltile(A a_tile, B b_tile, Accumulator& c, SFA sfa_buf,
                                                SFB sfb_buf, Site site = Site::here()) const {
    check_scaled();
    check_full_tile();
    static_assert(Named == kChunks,
                  "mma_blockscaled_fulltile reads only the chunk layout: call it with "
                  "<SfLayout::kBlockscaledChunkKMajor>.");
    constexpr bool kPaired = kHalves == 2 && kRows % 2 == 0 && kCols % 2 == 0;
    static_assert(kPaired,
                  "A compact scale word covers 32 rows: make warp_row_tiles and warp_col_tiles "
                  "multiples of 32.");
    // So that nothing follows a refusal's sentence.
    if constexpr (kScaled && kPaired && kBlocks >= 1 && Named == kChunks) {
      follow_tables(a_tile, b_tile, c, sfa_buf, sfb_buf, site);
    }
  }

  // The same in plain mode, with the same lifecycle.
  template <class A, class B>
  TILEPIPE_DEVICE void mma_fulltile(A a_tile, B b_tile, Accumulator& c,
                                    Site site = Site::here()) const {
    check_full_tile();
    FragmentsA a[min_of(kBlocks, 2)];
    FragmentsB b[min_of(kBlocks, 2)];
    constexpr auto kLifecycle =
        SM120BlockScaleTile{.kblocks = kBlocks}.package_pingpong_lifecycle();
    constexpr int kSteps = kLifecycle.size();
    TILEPIPE_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      const PackageStep step = kLifecycle[s];
      if (step.op == PackageStep::Op::kCopy) {
        ldmatrix_a(a[step.package], a_tile, step.kblock, 0, site);
        ldmatrix_b(b[step.package], b_tile, step.kblock, 0, site);
      } else {
        mma(a[step.package], b[step.package], c, step.kblock, site);
      }
    }
  }

 private:
  static constexpr void check_scaled() {
    static_assert(kScaled,
                  "A plain emitter takes no scales: set is_blockscaled, or leave them out.");
  }
  static constexpr void check_full_tile() {
    static_assert(kBlocks >= 1 && C.reduce_k == 1,
                  "A full tile needs a chunk of at least one K block, and a reduce_k of 1.");
  }

  template <class A, class B, class SFA, class SFB>
  TILEPIPE_DEVICE void follow_tables(A a_tile, B b_tile, Accumulator& c, SFA sfa_buf, SFB sfb_buf,
                                     Site site) const {
    constexpr auto kTile = SM120BlockScaleTile::from_emitter(C);
    const auto of_a = scale_tile<kChunks, kTile.tile_m, FragmentsA, kBlocks>(sfa_buf);
    const auto of_b = scale_tile<kChunks, kTile.tile_n, FragmentsB, kBlocks>(sfb_buf);
    Package packages[min_of(kBlocks, 2)];

    constexpr auto kLifecycle = kTile.package_pingpong_lifecycle();
    constexpr int kSteps = kLifecycle.size();
    TILEPIPE_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      const PackageStep step = kLifecycle[s];
      Package& p = packages[step.package];
      if (step.op == PackageStep::Op::kCopy) {
        const auto rows = kTile.compact_selector_scale_rows(isa::lane_index(), warp_m(), warp_n());
        ldmatrix_a(p.a, a_tile, step.kblock, 0, site);
        ldmatrix_b(p.b, b_tile, step.kblock, 0, site);
        detail::load_scales<kScales>(p.sfa, of_a, rows.sfa, step.kblock * kScales, site);
        detail::load_scales<kScales>(p.sfb, of_b, rows.sfb, step.kblock * kScales, site);
      } else {
        mma(p, c, site);
      }
    }
  }

  template <SfLayout Named, int ChunkRows, class Operand, int Blocks, class Tile>
  static constexpr auto scale_tile(Tile tile) {
    const auto bytes = detail::scale_bytes<C.stype, Named, ChunkRows>(tile);
    using Bytes = decltype(bytes);
    static_assert(Bytes::kRows >= Operand::kTileRows && Bytes::kCols >= Blocks * kScales &&
                      Bytes::kCols % kScales == 0,
                  "The scale tile does not cover the emitter's rows and K blocks. Outside "
                  "mma_blockscaled_fulltile, the chunk layout has only 128 rows.");
    return bytes;
  }

  TILEPIPE_DEVICE static void issue(const FragmentsA& a, const FragmentsB& b, Accumulator& c,
                                    const MmaIssue& at, [[maybe_unused]] u32 sfa,
                                    [[maybe_unused]] u32 sfb, Site site) {
    const int group = at.mma_j * kHalves + at.n8_half;
    const auto& both = b.atoms[at.mma_j];
    const Vector<u32, 2> half{{both[2 * at.n8_half], both[2 * at.n8_half + 1]}};
    auto sums = c.get(at.mma_i, group, site);
    if constexpr (kScaled) {
      sums = isa::mma_block_scaled<kOp>(a.atoms[at.mma_i], half, sums, {sfa, 0, at.thread_id_a},
                                        {sfb, 0, at.thread_id_b}, site);
    } else {
      sums = isa::mma<kOp>(a.atoms[at.mma_i], half, sums, 0, site);
    }
    c.set(at.mma_i, group, sums, site);
  }

  int warp_;
};

}  // namespace tilepipe
