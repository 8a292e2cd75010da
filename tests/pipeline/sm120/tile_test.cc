#include <array>
#include <limits>
#include <map>

#include <tilepipe/layout/tile_layouts.h>
#include <tilepipe/pipeline/sm120/block_scale_tile.h>

#include "tests/pipeline/sm120/records.h"

namespace tilepipe::testing {
namespace {

using Tile = SM120BlockScaleTile;
using Op = PackageStep::Op;
constexpr SfLayout kChunks = SfLayout::kBlockscaledChunkKMajor;

constexpr EmitterConfig emitter_of(int row_warps, int col_warps, int rows, int cols, int chunk) {
  return EmitterConfig{.block_row_warps = row_warps,
                       .block_col_warps = col_warps,
                       .warp_row_tiles = rows,
                       .warp_col_tiles = cols,
                       .chunk = chunk}
      .with(BlockScaleMmaConfig::nvfp4());
}

// Every table is a constant expression.
constexpr Tile kTile = Tile::from_emitter(emitter_of(2, 2, 64, 64, 256));
static_assert(kTile.validate() == TileRule::kOk && kTile.warpgroup_issues == 128);
static_assert(kTile.compact_selector_scale_rows(5, 1, 0).sfa[1] == 105);
static_assert(kTile.compact_selector_scale_word_offsets(5, 1, 0, 2).sfa[1] == 256 + 9 * 4 + 3);
static_assert(kTile.omma_sf_issue_schedule_per_warp()[15] == MmaIssue{1, 3, 1, 0, 1, 1, 3});
static_assert(kTile.compact_selector_effective_rows(5, 0, 1, {1, 3, 1, 0, 1, 1, 3}).sfb == 121);
static_assert(kTile.package_pingpong_lifecycle()[5] == PackageStep{Op::kCopy, 1, 3});
static_assert(lift<kTile>() == kTile);
static_assert(equivalent(sf_tile_layout(kChunks, 128, 8), scale_factor_layout(128, 8)));
static_assert(!equivalent(sf_tile_layout(kChunks, 256, 8), scale_factor_layout(256, 8)));

TEST_CASE("the instructions' descriptions") {
  constexpr BlockScaleMmaConfig kNvFp4;
  CHECK_EQ(std::string(kNvFp4.mma_prefix()), "m16n8k64");
  CHECK_EQ(std::string(BlockScaleMmaConfig::mxfp8().mma_prefix()), "m16n8k32");
  for (const auto& mma : {kNvFp4, BlockScaleMmaConfig::mxfp4(), BlockScaleMmaConfig::mxfp8(),
                          BlockScaleMmaConfig::mxfp8(DType::kE5m2, DType::kE2m1)}) {
    CHECK(mma.exists());
    CHECK_EQ(mma.scale_vec_size * mma.sf_vec_size, mma.atom_k);
    CHECK((EmitterConfig{}.with(mma).instruction() == mma));
  }
  CHECK_FALSE(BlockScaleMmaConfig{.scale_type = DType::kUe8m0}.exists());
  CHECK_FALSE(BlockScaleMmaConfig{.accum_dtype = DType::kF16}.exists());
  CHECK_FALSE(BlockScaleMmaConfig::mxfp8(DType::kBf16).exists());
}

TEST_CASE("an issue applies the scales of its own rows, and a word is where its layout says") {
  const Tile tile = Tile::from_emitter(emitter_of(3, 2, 32, 96, 128));
  for (int lane = 0; lane < 32; ++lane) {
    for (const MmaIssue issue : tile.omma_sf_issue_schedule_per_warp()) {
      const auto rows = tile.compact_selector_effective_rows(lane, 2, 1, issue);
      CHECK_EQ(rows.sfa, 64 + 16 * issue.mma_i + 8 * (lane % 2) + lane / 4);
      CHECK_EQ(rows.sfb, 96 + 16 * issue.mma_j + 8 * issue.n8_half + lane / 4);
    }
    const auto rows = tile.compact_selector_scale_rows(lane, 2, 1);
    const auto words = tile.compact_selector_scale_word_offsets(lane, 2, 1, 1);
    CHECK_EQ(4 * words.sfa[0], sf_tile_layout(kChunks, 96, 8)(rows.sfa[0], 4));
    CHECK_EQ(4 * words.sfb[2], sf_tile_layout(kChunks, 192, 8)(rows.sfb[2], 4));
  }
}

TEST_CASE("a question outside the tile has an error and no answer") {
  for (const auto& [lane, warp_m, warp_n, kblock, why] : {std::tuple{32, 0, 0, 0, "lane"},
                                                          {-1, 0, 0, 0, "lane"},
                                                          {0, 2, 0, 0, "warp"},
                                                          {0, 0, -1, 0, "warp"},
                                                          {0, 0, 0, 4, "K block"},
                                                          {0, 0, 0, -1, "K block"}}) {
    const auto words = kTile.compact_selector_scale_word_offsets(lane, warp_m, warp_n, kblock);
    REQUIRE_FALSE(words.valid());
    CHECK_NE(std::string(words.error).find(why), std::string::npos);
    CHECK_EQ(words.sfa.size() + words.sfb.size(), 0);
  }
  CHECK_FALSE(kTile.compact_selector_effective_rows(0, 0, 0, {.sfb_word = 2}).valid());
  CHECK_FALSE(Tile{}.compact_selector_scale_rows(0, 0, 0).valid());
  CHECK_EQ(Tile{}.omma_sf_issue_schedule_per_warp().size(), 0);

  const EmitterConfig emitter = emitter_of(2, 2, 64, 64, 256);
  CHECK_EQ(Tile::from_emitter(emitter, kChunks, 3).tile_k, 192);
  CHECK((Tile::from_emitter(emitter, kChunks, 0).validate() == TileRule::kTileNotPositive));
  const int huge = std::numeric_limits<int>::max() / 32 * 32;
  CHECK((Tile::from_emitter(emitter_of(huge, huge, huge, huge, huge)).validate() ==
         TileRule::kTileM));
}

std::string name_of(TileRule rule) {
  const std::array names{"ok",
                         "tile_not_positive",
                         "warps_not_positive",
                         "tile_m",
                         "tile_n",
                         "atom_grid",
                         "warp_m",
                         "warp_n",
                         "multiple_of_32",
                         "tile_k",
                         "layout",
                         "words",
                         "issues"};
  return names.at(static_cast<size_t>(rule));
}

SfLayout layout_in(Record& record) {
  return record.word() == "blockscaled_chunk_kmajor" ? kChunks : SfLayout::kRowMajor;
}

// The records list the fields in the struct's order.
Tile tile_in(Record& r) {
  return {r.number(), r.number(),   r.number(), r.number(), r.number(), r.number(),
          r.number(), r.number(),   r.number(), r.number(), r.number(), r.number(),
          r.number(), layout_in(r), r.number(), r.number(), r.number(), r.number()};
}

const Tile& geometry_in(Record& record) {
  static const std::map<int, Tile> kGeometries = [] {
    std::map<int, Tile> all;
    for_each_record("tile_geometries", [&](Record& r) {
      const int number = r.number();
      all[number] = tile_in(r);
    });
    return all;
  }();
  return kGeometries.at(record.number());
}

template <class List> std::string joined(const List& numbers) {
  std::string text;
  for (const int number : numbers) text += (text.empty() ? "" : ",") + std::to_string(number);
  return text;
}

GOLDEN_TEST("tiles are derived and validated as recorded") {
  for_each_record("tile_geometries", [](Record& r) {
    r.number();
    const Tile t = tile_in(r);
    CHECK((t == Tile::from_emitter(emitter_of(t.block_row_warps, t.block_col_warps,
                                              t.warp_row_tiles, t.warp_col_tiles, t.tile_k))));
  });
  for_each_record("tile_validate", [](Record& r) {
    const Tile tile = tile_in(r);
    CHECK_EQ(name_of(tile.validate()), r.word());
    CHECK_EQ(tile.error() == nullptr, tile.valid());
  });
  for_each_record("tile_from_emitter", [](Record& r) {
    const std::array given{r.number(), r.number(), r.number(), r.number(), r.number()};
    const EmitterConfig emitter = std::apply(emitter_of, given);
    const Tile t = Tile::from_emitter(emitter, layout_in(r));
    CHECK_EQ(emitter.has_whole_atoms() ? name_of(t.validate()) : "emitter", r.word());
    if (!t.valid()) return;
    for (const int size : {t.tile_m, t.tile_n, t.tile_k, t.kblocks, t.sfa_words, t.sfb_words,
                           t.warp_issues, t.warpgroup_issues}) {
      CHECK_EQ(size, r.number());
    }
  });
}

GOLDEN_TEST("lanes hold and select the recorded scales") {
  for_each_record("tile_scale_rows", [](Record& r) {
    const Tile& tile = geometry_in(r);
    const auto [m, n, lane] = std::array{r.number(), r.number(), r.number()};
    const auto rows = tile.compact_selector_scale_rows(lane, m, n);
    CHECK_EQ(joined(rows.sfa), r.word());
    CHECK_EQ(joined(rows.sfb), r.word());
  });
  for_each_record("tile_word_offsets", [](Record& r) {
    const Tile& tile = geometry_in(r);
    const auto [m, n, kblock, lane] = std::array{r.number(), r.number(), r.number(), r.number()};
    const auto words = tile.compact_selector_scale_word_offsets(lane, m, n, kblock);
    CHECK_EQ(joined(words.sfa), r.word());
    CHECK_EQ(joined(words.sfb), r.word());
  });
  for_each_record("tile_source_lanes", [](Record& r) {
    const auto source =
        r.word() == "SFA" ? Tile::sfa_selector_source_lane : Tile::sfb_selector_source_lane;
    const auto [id, lane] = std::array{r.number(), r.number()};
    CHECK_EQ(source(lane, id), r.number());
  });
  for_each_record("tile_effective_rows", [](Record& r) {
    const Tile& tile = geometry_in(r);
    const auto [m, n, index] = std::array{r.number(), r.number(), r.number()};
    const MmaIssue issue = tile.omma_sf_issue_schedule_per_warp()[index];
    std::array<int, 32> of_a{};
    std::array<int, 32> of_b{};
    for (int lane = 0; lane < 32; ++lane) {
      const auto rows = tile.compact_selector_effective_rows(lane, m, n, issue);
      of_a[lane] = rows.sfa;
      of_b[lane] = rows.sfb;
    }
    CHECK_EQ(joined(of_a), r.word());
    CHECK_EQ(joined(of_b), r.word());
  });
}

GOLDEN_TEST("issues and packages come in the recorded order") {
  std::map<const Tile*, int> issues;
  for_each_record("tile_issue_schedule", [&](Record& r) {
    const Tile& tile = geometry_in(r);
    const MmaIssue issue = tile.omma_sf_issue_schedule_per_warp()[r.number()];
    CHECK((issue == MmaIssue{r.number(), r.number(), r.number(), r.number(), r.number(), r.number(),
                             r.number()}));
    ++issues[&tile];
  });
  for (const auto& [tile, count] : issues)
    CHECK_EQ(tile->omma_sf_issue_schedule_per_warp().size(), count);

  const auto lifecycle = [](int kblocks) {
    return Tile::from_emitter(emitter_of(1, 1, 32, 32, 64 * kblocks)).package_pingpong_lifecycle();
  };
  std::map<int, int> steps;
  for_each_record("tile_lifecycle", [&](Record& r) {
    const int kblocks = r.number();
    const PackageStep step = lifecycle(kblocks)[r.number()];
    CHECK(
        (step == PackageStep{r.word() == "copy" ? Op::kCopy : Op::kGemm, r.number(), r.number()}));
    ++steps[kblocks];
  });
  for (const auto& [kblocks, count] : steps) CHECK_EQ(lifecycle(kblocks).size(), count);
}

}  // namespace
}  // namespace tilepipe::testing
