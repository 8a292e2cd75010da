#include "winners.h"

#include <algorithm>
#include <array>

namespace tilepipe::timing {
namespace {

// As one kind of the raw kernels took its operands.
struct RawOperands {
  const char* name;
  Format b;
  std::optional<Format> a = {};
};

constexpr RawOperands kDenseBf16{"bf16", Format::plain(DType::kBf16)};
constexpr RawOperands kBlockFp8{"fp8", Format::fp8(Fp8Block::k128x128)};
constexpr RawOperands kSparseA{"2:4", Format::plain(DType::kBf16), Format::sparse(DType::kBf16)};
constexpr RawOperands kPackedFp4{"mxfp4", Format::microscaled(MicroFormat::kMxFp4)};

struct TiledWinner {
  RawOperands operands;
  std::array<i64, 3> sizes;  // M, N and K
  int tile_m;
  int tile_n;
  int cluster_m;
  int cluster_n;
  int band_rows;
  bool zigzag;
  bool split_tail;
};

constexpr auto kTiledWinners = std::to_array<TiledWinner>({
    {kDenseBf16, {4096, 4096, 4096}, 128, 256, 2, 1, 2048, true, false},
    {kDenseBf16, {8192, 8192, 8192}, 128, 256, 2, 1, 2048, true, true},
    {kDenseBf16, {2048, 2048, 2048}, 256, 128, 1, 2, 2048, false, false},
    {kDenseBf16, {4096, 14336, 4096}, 128, 256, 2, 1, 2048, false, true},
    {kDenseBf16, {4096, 4096, 14336}, 128, 256, 2, 1, 2048, false, true},
    {kBlockFp8, {4096, 7168, 16384}, 128, 256, 2, 1, 2048, true, false},
    {kBlockFp8, {4096, 4096, 7168}, 128, 256, 2, 1, 2048, false, false},
    {kBlockFp8, {4096, 24576, 1536}, 128, 256, 2, 1, 2048, false, false},
    {kBlockFp8, {4096, 2112, 7168}, 128, 192, 2, 1, 1024, false, false},
    {kBlockFp8, {4096, 32768, 512}, 128, 256, 2, 1, 4096, false, false},
    {kSparseA, {4096, 4096, 4096}, 128, 256, 2, 1, 2048, true, false},
    {kSparseA, {8192, 8192, 8192}, 256, 192, 2, 1, 4096, false, false},
});

struct SwappedWinner {
  RawOperands operands;
  std::array<i64, 3> sizes;
  int tile_m;
  int tile_n;
  int cluster_n;
  int split_k;
  int blocks_per_sm;
  int lead;
  bool evict_weights;
  bool constant_weights;
};

constexpr auto kSwappedWinners = std::to_array<SwappedWinner>({
    {kDenseBf16, {1, 7168, 16384}, 8, 128, 1, 4, 2, 3, true, true},
    {kDenseBf16, {16, 7168, 16384}, 16, 128, 1, 4, 2, 3, true, true},
    {kDenseBf16, {64, 7168, 16384}, 64, 128, 2, 2, 1, 3, true, true},
    {kDenseBf16, {128, 7168, 16384}, 128, 128, 2, 2, 1, 0, false, true},
    {kDenseBf16, {1, 4096, 7168}, 8, 64, 1, 2, 1, 3, true, true},
    {kDenseBf16, {16, 4096, 7168}, 16, 64, 1, 2, 1, 3, true, true},
    {kDenseBf16, {64, 4096, 7168}, 64, 64, 1, 2, 1, 3, true, true},
    {kDenseBf16, {128, 4096, 7168}, 128, 64, 1, 2, 1, 0, true, true},
    {kDenseBf16, {1, 4096, 4096}, 8, 64, 1, 2, 1, 3, true, true},
    {kDenseBf16, {16, 4096, 4096}, 16, 64, 1, 2, 1, 3, true, true},
    {kDenseBf16, {64, 4096, 4096}, 64, 64, 1, 2, 1, 0, true, true},
    {kDenseBf16, {128, 4096, 4096}, 128, 64, 1, 2, 1, 0, true, true},
    {kBlockFp8, {1, 7168, 16384}, 8, 128, 1, 4, 2, 3, true, true},
    {kBlockFp8, {16, 7168, 16384}, 16, 128, 1, 2, 1, 3, true, true},
    {kBlockFp8, {64, 7168, 16384}, 64, 128, 2, 2, 1, 3, true, true},
    {kBlockFp8, {128, 7168, 16384}, 128, 128, 2, 2, 1, 0, false, true},
    {kBlockFp8, {1, 4096, 7168}, 8, 64, 1, 2, 2, -1, true, true},
    {kBlockFp8, {16, 4096, 7168}, 16, 64, 1, 2, 1, 3, true, true},
    {kBlockFp8, {64, 4096, 7168}, 64, 64, 1, 2, 1, 0, true, true},
    {kBlockFp8, {128, 4096, 7168}, 128, 64, 1, 2, 1, 0, true, true},
    {kBlockFp8, {1, 4096, 4096}, 8, 64, 1, 2, 2, -1, true, true},
    {kBlockFp8, {16, 4096, 4096}, 16, 64, 1, 2, 2, -1, true, true},
    {kBlockFp8, {64, 4096, 4096}, 64, 64, 1, 2, 2, 0, true, false},
    {kBlockFp8, {128, 4096, 4096}, 128, 64, 1, 2, 2, 0, true, false},
    {kPackedFp4, {1, 7168, 16384}, 8, 128, 1, 4, 2, -1, true, true},
    {kPackedFp4, {16, 7168, 16384}, 16, 128, 1, 4, 2, -1, true, true},
    {kPackedFp4, {64, 7168, 16384}, 64, 128, 2, 4, 2, 0, true, false},
    {kPackedFp4, {128, 7168, 16384}, 128, 64, 2, 2, 2, 3, true, true},
    {kPackedFp4, {1, 4096, 7168}, 8, 64, 1, 2, 2, 0, true, false},
    {kPackedFp4, {16, 4096, 7168}, 16, 64, 1, 2, 2, 0, true, false},
    {kPackedFp4, {64, 4096, 7168}, 64, 64, 1, 2, 2, 3, true, false},
    {kPackedFp4, {128, 4096, 7168}, 128, 64, 1, 2, 1, 0, false, true},
    {kPackedFp4, {1, 4096, 4096}, 8, 64, 1, 2, 2, 0, true, false},
    {kPackedFp4, {16, 4096, 4096}, 16, 64, 1, 2, 2, 0, false, false},
    {kPackedFp4, {64, 4096, 4096}, 64, 64, 1, 2, 2, 3, true, false},
    {kPackedFp4, {128, 4096, 4096}, 128, 64, 1, 2, 1, 0, false, true},
});

struct Winner {
  RawOperands operands;
  std::array<i64, 3> sizes;
  GemmTiling tiling;  // Not its stages, nor what did not apply to that kernel.
  bool constant_weights = true;
};

std::vector<Winner> all_winners() {
  std::vector<Winner> all;
  all.reserve(kTiledWinners.size() + kSwappedWinners.size());
  for (const TiledWinner& w : kTiledWinners) {
    all.push_back({.operands = w.operands,
                   .sizes = w.sizes,
                   .tiling = {.schedule = Schedule::kCooperative,
                              .tile_m = w.tile_m,
                              .tile_n = w.tile_n,
                              .cluster_m = w.cluster_m,
                              .cluster_n = w.cluster_n,
                              .split_k = 1,
                              .zigzag = w.zigzag,
                              .blocks_per_sm = 1,
                              .split_tail = w.split_tail,
                              .band_rows = w.band_rows}});
  }
  for (const SwappedWinner& w : kSwappedWinners) {
    all.push_back({.operands = w.operands,
                   .sizes = w.sizes,
                   .tiling = {.schedule = Schedule::kSwapped,
                              .tile_m = w.tile_m,
                              .tile_n = w.tile_n,
                              .cluster_m = 1,
                              .cluster_n = w.cluster_n,
                              .split_k = w.split_k,
                              .zigzag = false,
                              .blocks_per_sm = w.blocks_per_sm,
                              .evict_weights = w.evict_weights,
                              .lead = w.lead},
                   .constant_weights = w.constant_weights});
  }
  return all;
}

bool same_cut(const GemmTiling& x, const GemmTiling& y) {
  return x.schedule == y.schedule && x.tile_m == y.tile_m && x.tile_n == y.tile_n &&
         x.cluster_m == y.cluster_m && x.cluster_n == y.cluster_n && x.split_k == y.split_k;
}

bool tune_times(const GemmTiling& winner, const GemmChoice& choice) {
  return std::ranges::any_of(choice.candidates, [&](const GemmCandidate& each) {
    const GemmTiling& ours = each.tiling;
    const bool same_settings =
        winner.schedule == Schedule::kSwapped
            ? ours.evict_weights == winner.evict_weights && ours.lead == winner.lead
            : ours.split_tail == winner.split_tail && ours.band_rows == winner.band_rows;
    return each.timed && same_cut(ours, winner) && ours.zigzag == winner.zigzag &&
           ours.blocks_per_sm == winner.blocks_per_sm && same_settings;
  });
}

}  // namespace

absl::StatusOr<std::vector<WinnerStanding>> standing_of_winners() {
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceContext device,
                            DeviceContext::open("sim:sm90", {.sms = kH100Sms}));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceBuffer workspace, device.allocate(kMaxWorkspaceBytes));
  std::vector<WinnerStanding> standings;
  for (const Winner& winner : all_winners()) {
    const auto [m, n, k] = winner.sizes;
    TILEPIPE_ASSIGN_OR_RETURN(GemmArguments arguments,
                              placeholders_for({.m = m,
                                                .n = n,
                                                .k = k,
                                                .format = winner.operands.b,
                                                .a_format = winner.operands.a,
                                                .prepared_for = "sm_90a"}));
    arguments.b.constant = false;  // Prepared weights would always be.
    TILEPIPE_ASSIGN_OR_RETURN(const GemmChoice choice,
                              explain_gemm(arguments, device,
                                           {.constant_weights = winner.constant_weights,
                                            .workspace = {workspace.data(), workspace.size()}}));
    // The first candidate is the choice of one who has no tuning table.
    standings.push_back({absl::StrFormat("%s %dx%dx%d", winner.operands.name, m, n, k),
                         tune_times(winner.tiling, choice),
                         same_cut(choice.candidates[0].tiling, winner.tiling)});
  }
  return standings;
}

}  // namespace tilepipe::timing
