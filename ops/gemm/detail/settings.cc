#include <range/v3/view/cartesian_product.hpp>

#include <tilepipe/ops/gemm/detail/settings.h>

namespace tilepipe::detail {
namespace {

constexpr double kCachedBytes = 40e6;  // What L2 keeps of the operands.
// Smaller weights may well be in L2 again for their next product.
constexpr double kStreamedElements = 8e6;
constexpr int kBand = TileSchedule::kBandRows;

}  // namespace

std::vector<GemmPlan> with_settings(const GemmProblem& problem, const GemmPlan& plan,
                                    const GemmEstimate& estimate) {
  const GemmConfig& c = plan.config;
  const GemmTiling& pinned = problem.pinned;
  const bool counted = c.work().has_counts();
  const i64 rows = c.work().clips_rows() ? problem.expected_count : problem.m;
  const auto elements = [&](i64 lines) {
    return static_cast<double>(lines) * static_cast<double>(problem.k);
  };

  // The order of a zigzag depends on the tile, which a deterministic call may not rely on.
  const bool may_zigzag = problem.family->is_on("sm_90a") && c.grouping == Grouping::kNone &&
                          !problem.one_order && !problem.deterministic &&
                          (!c.swapped() || problem.family == &kSparseFamily);
  const bool has_waves = estimate.waves > 1;
  const bool outgrows_l2 = elements(problem.m + problem.n) * size_of(c.input) > kCachedBytes;
  std::vector<bool> zigzags{false};
  if (may_zigzag && has_waves) zigzags = {outgrows_l2, !outgrows_l2};
  if (may_zigzag && pinned.zigzag) zigzags = {*pinned.zigzag};

  std::vector<int> bands{kBand};
  if (has_waves && rows > kBand / 2) bands.push_back(kBand / 2);
  if (has_waves && rows > kBand) bands.push_back(2 * kBand);
  if (pinned.band_rows > 0) bands = {pinned.band_rows};

  // Weights that are read once would only push the tokens out of L2.
  const bool streams = !plan.repack && rows <= i64{c.tile_m} * c.cluster_m &&
                       elements(problem.n * problem.groups) >= kStreamedElements;
  std::vector<bool> evictions{streams};
  if (streams) evictions.push_back(false);
  if (pinned.evict_weights) evictions = {*pinned.evict_weights};

  // With counts, a block does not know which work is its last.
  const bool may_lead = c.swapped() && !counted;
  std::vector<int> leads{-1};
  if (may_lead && streams) leads = {3, 0, -1};
  if (may_lead && pinned.lead >= -1) leads = {*pinned.lead};

  std::vector<GemmPlan> plans;
  for (const auto& [zigzag, band, evict, lead] :
       ranges::views::cartesian_product(zigzags, bands, evictions, leads)) {
    GemmPlan& each = plans.emplace_back(plan);
    each.zigzag = zigzag;
    each.band_rows = band;
    each.evict_weights = evict;
    each.lead = lead;
  }
  return plans;
}

}  // namespace tilepipe::detail
