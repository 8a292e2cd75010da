// `SM120BlockScaleTile`: the geometry of a block's tile, and the tables that its MMAs follow.
//
//   constexpr auto kTile = SM120BlockScaleTile::from_emitter(kConfig);
//   static_assert(kTile.omma_sf_issue_schedule_per_warp()[3].thread_id_b == 3);
//   for (const int row : kTile.compact_selector_scale_rows(lane, 0, 0).sfa) ...
//
// An issue reads A's scales from half of the lanes and B's from a quarter. The others carry those
// of the issues beside it, so one register covers 32 rows: two atoms of A, or four issues of B.
//
// As with `Layout`, a call with no answer stops a constant expression with a sentence, and at run
// time gives a result that is not `valid()`.
#pragma once

#include <tilepipe/pipeline/sm120/config.h>

namespace tilepipe {

// A list that works out each entry when asked, so it has no capacity and takes no registers.
template <class Rule> struct ComputedList {
  Rule rule;
  int count = 0;

  struct Iterator {
    Rule rule;
    int index;

    constexpr auto operator*() const { return rule(index); }
    constexpr void operator++() { ++index; }
    constexpr bool operator!=(int end) const { return index < end; }
  };

  constexpr int size() const { return count; }
  constexpr auto operator[](int index) const {
    if (__builtin_is_constant_evaluated() && (index < 0 || index >= count)) {
      detail::layout_error("The index is outside its list.");
    }
    return rule(index);
  }
  constexpr Iterator begin() const { return {rule, 0}; }
  constexpr int end() const { return count; }
};

// One m16n8 instruction of a K block.
struct MmaIssue {
  int mma_i = 0;    // The atom of A.
  int mma_j = 0;    // The atom of B.
  int n8_half = 0;  // Which 8 of its columns.
  // Which of a lane's scale registers it reads.
  int sfa_word = 0;
  int sfb_word = 0;
  // Which lanes supply them; see `sfa_selector_source_lane`.
  int thread_id_a = 0;
  int thread_id_b = 0;

  friend constexpr bool operator==(const MmaIssue&, const MmaIssue&) = default;
};

// A package is one set of registers for A, B and their scales.
struct PackageStep {
  // Load the package from K block `kblock`, or multiply what it holds.
  enum class Op : u8 { kCopy, kGemm };

  Op op = Op::kCopy;
  int package = 0;
  int kblock = 0;

  friend constexpr bool operator==(const PackageStep&, const PackageStep&) = default;
};

namespace detail {

struct Progression {
  int first = 0;
  int step = 0;

  constexpr int operator()(int index) const { return first + index * step; }
};

struct IssueOrder {
  int warp_cols = 1;

  constexpr MmaIssue operator()(int index) const {
    const int i = index / 2 / warp_cols;
    const int j = index / 2 % warp_cols;
    const int half = index % 2;
    return {i, j, half, i / 2, j / 2, i % 2, 2 * (j % 2) + half};
  }
};

// Two copies, then each multiplication followed by its package's refill while blocks remain.
struct PingPong {
  int kblocks = 0;

  constexpr PackageStep operator()(int position) const {
    using Op = PackageStep::Op;
    const int ahead = min_of(kblocks, 2);
    const int turn = position - ahead;
    const int refills = kblocks - ahead;
    if (turn < 0) return {Op::kCopy, position, position};
    if (turn >= 2 * refills) return {Op::kGemm, (turn - refills) % 2, turn - refills};
    return {turn % 2 == 0 ? Op::kGemm : Op::kCopy, turn / 2 % 2, turn / 2 + turn % 2 * 2};
  }
};

// Clamped, so that a size too large for an int fails validation and does not wrap.
constexpr int clamped_product(i64 a, i64 b) {
  return static_cast<int>(min_of(max_of(a * b, -Layout::kMaxExtent), Layout::kMaxExtent));
}

}  // namespace detail

// Something for A's scales and for B's, or the sentence that says why not.
template <class T> struct ForScales {
  T sfa = {};
  T sfb = {};
  const char* error = nullptr;

  constexpr bool valid() const { return error == nullptr; }
};

// The rules of a tile, in the order in which they are checked.
enum class TileRule : u8 {
  kOk,
  kTileNotPositive,
  kWarpsNotPositive,
  kTileM,
  kTileN,
  kAtomGrid,
  kWarpM,
  kWarpN,
  kMultipleOf32,
  kTileK,
  kLayout,
  kWords,
  kIssues,
};

// Make one with `from_emitter`.
struct SM120BlockScaleTile {
  using Numbers = ComputedList<detail::Progression>;

  int tile_m = 0;
  int tile_n = 0;
  int tile_k = 0;
  int block_row_warps = 0;
  int block_col_warps = 0;
  int warp_rows = 0;  // Atoms of each warp.
  int warp_cols = 0;
  int warp_row_tiles = 0;  // Elements of each warp.
  int warp_col_tiles = 0;
  int kblocks = 0;
  int micro_size_m = 16;
  int micro_size_n = 16;
  int micro_size_k = 64;
  SfLayout sf_layout = SfLayout::kBlockscaledChunkKMajor;
  int sfa_words = 0;  // Scale registers of each lane, for one K block.
  int sfb_words = 0;
  int warp_issues = 0;       // For one K block.
  int warpgroup_issues = 0;  // The same for all the warps, however many.

  // The K blocks are those that fit in the chunk.
  static constexpr SM120BlockScaleTile from_emitter(
      const EmitterConfig& emitter, SfLayout layout = SfLayout::kBlockscaledChunkKMajor) {
    return from_emitter(emitter, layout, emitter.chunk / emitter.micro_size_k());
  }
  static constexpr SM120BlockScaleTile from_emitter(const EmitterConfig& e, SfLayout layout,
                                                    int k_blocks) {
    using detail::clamped_product;
    const int issues = clamped_product(i64{2} * e.warp_rows(), e.warp_cols());
    const SM120BlockScaleTile tile{
        .tile_m = clamped_product(e.block_row_warps, e.warp_row_tiles),
        .tile_n = clamped_product(e.block_col_warps, e.warp_col_tiles),
        .tile_k = clamped_product(k_blocks, e.micro_size_k()),
        .block_row_warps = e.block_row_warps,
        .block_col_warps = e.block_col_warps,
        .warp_rows = e.warp_rows(),
        .warp_cols = e.warp_cols(),
        .warp_row_tiles = e.warp_row_tiles,
        .warp_col_tiles = e.warp_col_tiles,
        .kblocks = k_blocks,
        .micro_size_m = EmitterConfig::micro_size_m(),
        .micro_size_n = e.micro_size_n(),
        .micro_size_k = e.micro_size_k(),
        .sf_layout = layout,
        .sfa_words = e.warp_rows() / 2,
        .sfb_words = e.warp_cols() / 2,
        .warp_issues = issues,
        .warpgroup_issues =
            clamped_product(issues, clamped_product(e.block_row_warps, e.block_col_warps))};
    if (__builtin_is_constant_evaluated()) static_cast<void>(tile.check(true));
    return tile;
  }

  // The first rule that is broken. Registers and shared memory are not counted.
  constexpr TileRule validate() const { return check(false).rule; }
  // That rule as a sentence, or null.
  constexpr const char* error() const { return check(false).sentence; }
  constexpr bool valid() const { return validate() == TileRule::kOk; }

  // The tile's rows whose words a lane loads.
  constexpr ForScales<Numbers> compact_selector_scale_rows(int lane, int warp_m, int warp_n) const {
    if (!valid()) return refuse<Numbers>(error());
    if (lane < 0 || lane >= 32) return refuse<Numbers>("A lane is 0 to 31.");
    if (warp_m < 0 || warp_m >= block_row_warps || warp_n < 0 || warp_n >= block_col_warps) {
      return refuse<Numbers>("The warp is outside the tile.");
    }
    const int row = lane % 4 * 8 + lane / 4;
    return {{{warp_m * warp_row_tiles + row, 32}, sfa_words},
            {{warp_n * warp_col_tiles + row, 32}, sfb_words}};
  }

  // Where those words are in the scale tiles, in words. MXFP4 has two K blocks to a word and MXFP8
  // four, so there `kblock` counts words.
  constexpr ForScales<Numbers> compact_selector_scale_word_offsets(int lane, int warp_m, int warp_n,
                                                                   int kblock) const {
    const ForScales<Numbers> rows = compact_selector_scale_rows(lane, warp_m, warp_n);
    if (!rows.valid()) return rows;
    if (kblock < 0 || kblock >= kblocks) return refuse<Numbers>("The K block is outside the tile.");
    if (i64{kblocks} * max_of(tile_m, tile_n) > Layout::kMaxExtent) {
      return refuse<Numbers>("A scale tile has fewer than 2^31 words.");
    }
    const auto offsets = [kblock](Numbers of, int height) {
      return Numbers{{kblock * height + of[0] % 32 * (height / 32) + of[0] / 32, 1}, of.size()};
    };
    return {offsets(rows.sfa, tile_m), offsets(rows.sfb, tile_n)};
  }

  // The lane whose register an issue with this thread id reads for `lane`'s row.
  static constexpr int sfa_selector_source_lane(int lane, int thread_id) {
    return (lane & -4) + 2 * (thread_id & 1) + (lane & 1);
  }
  static constexpr int sfb_selector_source_lane(int lane, int thread_id) {
    return (lane & -4) + (thread_id & 3);
  }

  // The issues of one K block. A tile that is not valid has none.
  constexpr ComputedList<detail::IssueOrder> omma_sf_issue_schedule_per_warp() const {
    if (!valid()) return {};
    return {{warp_cols}, warp_issues};
  }

  // The rows whose scales an issue applies for this lane.
  constexpr ForScales<int> compact_selector_effective_rows(int lane, int warp_m, int warp_n,
                                                           const MmaIssue& issue) const {
    const auto own = compact_selector_scale_rows(lane, warp_m, warp_n);
    if (!own.valid()) return {.error = own.error};
    if (issue.sfa_word < 0 || issue.sfa_word >= sfa_words || issue.sfb_word < 0 ||
        issue.sfb_word >= sfb_words) {
      return refuse<int>("The issue names a word that the tile does not have.");
    }
    const int from_a = sfa_selector_source_lane(lane, issue.thread_id_a);
    const int from_b = sfb_selector_source_lane(lane, issue.thread_id_b);
    return {compact_selector_scale_rows(from_a, warp_m, warp_n).sfa[issue.sfa_word],
            compact_selector_scale_rows(from_b, warp_m, warp_n).sfb[issue.sfb_word]};
  }

  // When each package is loaded and multiplied. It depends on `kblocks` alone.
  constexpr ComputedList<detail::PingPong> package_pingpong_lifecycle() const {
    return {{kblocks}, detail::clamped_product(2, max_of(kblocks, 0))};
  }

  friend constexpr bool operator==(const SM120BlockScaleTile&,
                                   const SM120BlockScaleTile&) = default;

 private:
  struct Verdict {
    TileRule rule = TileRule::kOk;
    const char* sentence = nullptr;
  };

  template <class T> static constexpr ForScales<T> refuse(const char* why) {
    if (__builtin_is_constant_evaluated()) detail::layout_error(why);
    return {.error = why};
  }

  // With `stops`, the compiler shows the line of the sentence.
  constexpr Verdict check(bool stops) const {
    const auto broken = [stops](TileRule rule, const char* sentence) {
      if (stops && __builtin_is_constant_evaluated()) detail::layout_error(sentence);
      return Verdict{rule, sentence};
    };
    using enum TileRule;
    if (tile_m <= 0 || tile_n <= 0 || tile_k <= 0)
      return broken(kTileNotPositive, "A tile has warps, and a chunk of at least one K block.");
    if (block_row_warps <= 0 || block_col_warps <= 0)
      return broken(kWarpsNotPositive, "A tile has at least one warp each way.");
    if (tile_m != i64{block_row_warps} * warp_row_tiles)
      return broken(kTileM, "tile_m must be block_row_warps * warp_row_tiles.");
    if (tile_n != i64{block_col_warps} * warp_col_tiles)
      return broken(kTileN, "tile_n must be block_col_warps * warp_col_tiles.");
    if (warp_rows <= 0 || warp_cols <= 0 || warp_rows % 2 != 0 || warp_cols % 2 != 0)
      return broken(kAtomGrid, "A warp's atoms come in pairs: give it multiples of 32 each way.");
    if (warp_row_tiles != i64{warp_rows} * micro_size_m)
      return broken(kWarpM, "warp_row_tiles must be warp_rows * micro_size_m.");
    if (warp_col_tiles != i64{warp_cols} * micro_size_n)
      return broken(kWarpN, "warp_col_tiles must be warp_cols * micro_size_n.");
    if (tile_m % 32 != 0 || tile_n % 32 != 0)
      return broken(kMultipleOf32, "tile_m and tile_n must be multiples of 32.");
    if (kblocks <= 0 || tile_k != i64{kblocks} * micro_size_k)
      return broken(kTileK, "tile_k must be kblocks * micro_size_k.");
    if (sf_layout != SfLayout::kBlockscaledChunkKMajor)
      return broken(kLayout, "A tile's sf_layout must be kBlockscaledChunkKMajor.");
    if (sfa_words != warp_rows / 2 || sfb_words != warp_cols / 2)
      return broken(kWords, "sfa_words and sfb_words must be half of warp_rows and of warp_cols.");
    if (warp_issues != i64{2} * warp_rows * warp_cols ||
        warpgroup_issues !=
            i64{warp_issues} * detail::clamped_product(block_row_warps, block_col_warps))
      return broken(kIssues,
                    "A warp has 2 issues to an atom, and warpgroup_issues counts all warps.");
    return {};
  }
};

}  // namespace tilepipe
