// SM120's MMA role: it sums A * B^T over the stages of a `TilePipeline`, or with their scales over
// those of a `BlockScaledTilePipeline`, and releases each stage once it has been read.
//
//   WarpMma<Ring, kConfig> mma(consumer);
//   mma.start(consumer.acquire());
//   for (int k = 1; k < k_tiles; ++k) mma.add(consumer.acquire());
//   epilogue.write(mma.finish(), origin);
//
// A stage's last K block waits in registers until the next stage's first loads have been issued,
// so the tensor cores have work during the wait for that stage. With promotion, its additions fill
// that wait instead.
//
// The scales may also be the f32 ones of load/block_scales.h, for stages of 128 of K. A plain
// emitter then promotes each stage's sums, and an MXFP8 one needs scales that are powers of two.
#pragma once

#include <tilepipe/pipeline/epilogue/promotion.h>
#include <tilepipe/pipeline/sm120/emitter.h>
#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {

// An `MmaRole`. The ring's consumer has exactly the warps that `C` names.
template <class Ring, EmitterConfig C> class WarpMma {
  using Emitter = TensorCoreIntrinEmitterSM120<C>;
  using Payload = typename Ring::PayloadType;
  static_assert(Ring::kConsumer.threads == Emitter::kThreads,
                "The MMA role and its emitter disagree: give the role 32 threads for each warp of "
                "block_row_warps x block_col_warps.");
  using Sfa = typename Payload::template Tile<(Payload::kHasScales ? 2 : 0)>;
  using Sfb = typename Payload::template Tile<(Payload::kHasScales ? 3 : 1)>;
  static constexpr bool kWideScales =
      Payload::kHasScales && detail::kSame<typename Sfa::Element, float>;
  static_assert(!kWideScales || C.chunk == kScaleBlock, "A stage with f32 scales has 128 of K.");
  static_assert((C.is_blockscaled ? Payload::kHasScales : Payload::kTiles == 2 || kWideScales),
                "A block-scaled emitter needs a BlockScaledTilePipeline, and a plain one a "
                "TilePipeline.");

  // The emitter is content with part of a tile, but this role must leave none of it out.
  template <int I, class Operand>
  static constexpr bool kCovers = Payload::template Tile<I>::kSize * Operand::kPacking ==
                                  Operand::kTileRows * Emitter::kBlocks * Operand::kBlockK;
  static_assert(kCovers<0, typename Emitter::FragmentsA> &&
                    kCovers<1, typename Emitter::FragmentsB>,
                "The stage's tiles are not the emitter's: its warps must cover their rows, and its "
                "chunk their K in whole K blocks.");

 public:
  using Stage = ConsumerStage<Ring>;
  using Result = typename Emitter::Accumulator;

  TILEPIPE_DEVICE explicit WarpMma(InputConsumer<Ring> consumer, Site site = Site::here())
      : emitter_(consumer.warp() * kWarpThreads + isa::lane_index(), site) {}

  // For tiles of one-byte scales that have more rows than their operands: the rows of each at which
  // those of A and of B begin.
  constexpr void scales_from(Coord rows) { first_scales_ = rows; }

  // Begins a sum. `members` is for a short group: how many of its tiles were loaded.
  TILEPIPE_DEVICE void start(Stage&& stage, int members = Ring::k_group_size,
                             Site site = Site::here()) {
    clear();
    add(detail::move(stage), members, site);
  }
  // Or begin with this, so that one `add` in a loop serves every stage.
  TILEPIPE_DEVICE void clear() {
    accumulator_.clear();
    waiting_ = false;
    k_ = 0;
  }

  // mma.sync reads only registers, so the stage is free at once.
  TILEPIPE_DEVICE void add(Stage&& stage, int members = Ring::k_group_size,
                           Site site = Site::here()) {
    isa::require_inside(members >= 1 && members <= Ring::k_group_size,
                        "the count of members is outside the stage's group", site);
    TILEPIPE_NO_UNROLL
    for (int j = 0; j < members; ++j) add_member(stage, j, site);
    stage.release(site);
  }

  // The calls of `MmaRole`. The place matters only to scales for 128 x 128; without it, a sum
  // starts at column 0.
  TILEPIPE_DEVICE void start(Stage&& stage, StagePlace place, Site site = Site::here()) {
    clear();
    add(detail::move(stage), place, site);
  }
  TILEPIPE_DEVICE void add(Stage&& stage, StagePlace place, Site site = Site::here()) {
    k_ = place.k;
    add(detail::move(stage), Ring::k_group_size, site);
  }

  // This warp's sums. They stay until the next `start` or `clear`.
  TILEPIPE_DEVICE Result& finish(Site site = Site::here()) {
    if (waiting_) multiply(kLast, site);
    waiting_ = false;
    return accumulator_;
  }

 private:
  static constexpr bool kPromotes = kWideScales && !C.is_blockscaled;
  // Registers have no room for a second copy of the widest sums, so those go a part at a time.
  static constexpr int kParts =
      kPromotes && C.block_col_warps == 1 && C.warp_col_tiles > 128 ? C.warp_col_tiles / 64 : 1;
  static constexpr int kPartCols = C.warp_col_tiles / kParts;
  static constexpr EmitterConfig part_config() {
    EmitterConfig part = C;
    part.warp_col_tiles = kPartCols;
    return part;
  }
  static constexpr EmitterConfig kPart = part_config();
  using PartEmitter = TensorCoreIntrinEmitterSM120<kPart>;
  using Package = typename PartEmitter::Package;
  static constexpr int kBlocks = Emitter::kBlocks;
  static constexpr int kLast = kParts * kBlocks - 1;
  // With an odd number, the next stage's first block would want the registers of this one's last.
  // Promotion has none to spare for it.
  static constexpr bool kCarries = kLast % 2 == 1 && !kPromotes;
  static constexpr Coord kWhole{C.tile_m(), C.tile_n()};
  static constexpr Coord kOwn{C.warp_row_tiles, C.warp_col_tiles};
  struct Nothing {};

  // The emitter's lifecycle, with its last step behind the next one's first.
  TILEPIPE_DEVICE void add_member(const Stage& stage, int j, Site site) {
    constexpr auto kLifecycle =
        SM120BlockScaleTile{.kblocks = kLast + 1}.package_pingpong_lifecycle();
    constexpr int kSteps = kLifecycle.size() - (kCarries ? 1 : 0);
    load(stage, j, 0, site);
    if (waiting_) multiply(kLast, site);
    if constexpr (kPromotes) {
      promotion_.load(stage.get_sfa_tile(j, site), stage.get_sfb_tile(j, site),
                      Result::origin(emitter_.warp(), 0), k_, site);
    }
    TILEPIPE_UNROLL
    for (int s = 1; s < kSteps; ++s) {
      const PackageStep step = kLifecycle[s];
      step.op == PackageStep::Op::kCopy ? load(stage, j, step.kblock, site)
                                        : multiply(step.kblock, site);
    }
    waiting_ = kCarries;
    k_ += C.chunk;
  }

  // `index` counts the K blocks of all the parts.
  TILEPIPE_DEVICE void load(const Stage& stage, int j, int index, Site site) {
    Package& p = packages_[index % 2];
    const auto [a, b] = stage.get_tile(j, site);
    emitter_.ldmatrix_a(p.a, a, index % kBlocks, 0, site);
    if constexpr (kParts == 1) {
      emitter_.ldmatrix_b(p.b, b, index, 0, site);
    } else {
      emitter_.ldmatrix_b(p.b, b.template tile<kPartCols, C.chunk>(index / kBlocks, 0),
                          index % kBlocks, 0, site);
    }
    if constexpr (C.is_blockscaled) {
      const auto [sfa, sfb] = stage.get_sf_tile(j, site);
      load_scales<true>(p.sfa, packages_[(index + 1) % 2].sfa, sfa, index, site);
      load_scales<false>(p.sfb, packages_[(index + 1) % 2].sfb, sfb, index, site);
    }
  }

  // A word of scales serves several K blocks, so the later ones take it from the block before.
  template <bool OfA, int Words, class Tile>
  TILEPIPE_DEVICE void load_scales(u32 (&words)[Words],
                                   [[maybe_unused]] const u32 (&earlier)[Words], Tile tile,
                                   int block, Site site) const {
    constexpr int kRows = OfA ? kWhole.row : kWhole.col;
    TILEPIPE_UNROLL
    for (int w = 0; w < Words; ++w) {
      const int row = OfA ? emitter_.scale_rows(w).row : emitter_.scale_rows(w).col;
      if constexpr (kWideScales) {
        const bool as_before = w > 0 && detail::kSquareScales<Tile> && Tile::kRows == 1;
        words[w] = block > 0   ? earlier[w]
                   : as_before ? words[0]
                               : detail::as_ue8m0(detail::block_scale<kRows>(tile, row, k_, site));
      } else {
        constexpr int kHeight = sizeof(typename Tile::Element) == 1 ? Tile::kRows
                                : C.warp_row_tiles == kWarpRows     ? 128
                                                                    : kRows;
        const auto bytes =
            detail::scale_bytes<C.stype, SfLayout::kBlockscaledChunkKMajor, kHeight>(tile);
        static_assert(kHeight >= kRows && decltype(bytes)::kCols >= kBlocks * C.scale_vec_size,
                      "The scale tile does not cover the emitter's rows and K blocks.");
        const int first = kHeight == kRows ? 0 : OfA ? first_scales_.row : first_scales_.col;
        const int scale = block * C.scale_vec_size;
        words[w] = scale % 4 == 0 ? detail::load_scales<4>(bytes(first + row, scale, site), site)
                                  : earlier[w] >> 8 * C.scale_vec_size % 32;
      }
    }
  }

  TILEPIPE_DEVICE void multiply(int index, Site site) {
    if constexpr (kPromotes) {
      if (index % kBlocks == 0) partial_.clear();
      emitter_.mma(packages_[index % 2], partial_, site);
      if (index % kBlocks < kBlocks - 1) return;
      TILEPIPE_UNROLL
      for (int i = 0; i < Result::kChunks; ++i)
        promotion_.add(accumulator_.chunks[i], i, index / kBlocks * kPartCols, partial_.chunks[i],
                       site);
    } else {
      emitter_.mma(packages_[index % 2], accumulator_, site);
    }
  }

  PartEmitter emitter_;
  Result accumulator_;
  Package packages_[2] = {};
  detail::Select<kPromotes, typename PartEmitter::Accumulator, Nothing> partial_;
  detail::Select<kPromotes, Promotion<Sfa, Sfb, kWhole, kOwn>, Nothing> promotion_;
  Coord first_scales_;
  int k_ = 0;             // The first column of the next stage.
  bool waiting_ = false;  // The last K block has been loaded and not multiplied.
};

}  // namespace tilepipe
