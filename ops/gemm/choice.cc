#include <array>

#include <range/v3/algorithm/min.hpp>
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/cartesian_product.hpp>
#include <range/v3/view/filter.hpp>
#include <range/v3/view/transform.hpp>

#include <tilepipe/ops/arguments.h>
#include <tilepipe/ops/gemm/choice.h>
#include <tilepipe/pipeline/block_scales.h>
#include <tilepipe/runtime/isa/backend.h>

namespace tilepipe::detail {
namespace {

constexpr std::array kTileWidths{256, 192, 128};
constexpr std::array kClusterHeights{2, 1};
constexpr int kMaxStages = 6;

int stages_that_fit(const GemmConfig& config) {
  constexpr int kSlotBytes = 8 * 16 * 128;  // A slab for each of eight warps.
  const int scale_bytes = config.block_scaled() ? 4 * config.tile_m + 128 : 0;
  const int stage_bytes = (config.tile_m + config.tile_n) * 128 + scale_bytes + 16;
  // The direct epilogue's empty storage still pushes the ring to its next alignment.
  const int output_bytes = config.tma_output ? config.output_slots * kSlotBytes : 1024;
  return std::min((kMaxSmemBytes - output_bytes) / stage_bytes, kMaxStages);
}

GemmConfig with_tiling(GemmConfig config, int tile_n, int cluster_m) {
  config.tile_n = tile_n;
  config.cluster_m = cluster_m;
  // At this width a fifth stage is worth more than a second slab.
  config.output_slots = tile_n == 192 ? 1 : 2;
  config.stages = stages_that_fit(config);
  return config;
}

// The threads' loads cannot multicast, and need registers that only the narrowest tile spares.
bool is_possible(const GemmConfig& config) {
  if (!config.tma_operands) return config.tile_n == 128 && config.cluster_m == 1;
  // The widest block-scaled tile has no register to spare for anything but TMA.
  return !config.block_scaled() || config.tile_n < 256 || (config.tma_scales && config.tma_output);
}

// Waves of tiles times a tile's time. The shares of the tensor cores' peak are rounded from raw
// kernels of the same design, timed on an H100.
double cost_of(const GemmConfig& config, i64 m, i64 n, int sms) {
  const i64 tiles =
      ceil_div<i64>(m, i64{config.tile_m} * config.cluster_m) * ceil_div<i64>(n, config.tile_n);
  const i64 waves = ceil_div<i64>(tiles, sms / config.cluster_m);
  const double of_width = config.tile_n == 256 ? 1 : config.tile_n == 192 ? 0.93 : 0.8;
  // With one row of tiles, the second block of a cluster has nothing to do.
  const double of_sharing = (config.cluster_m > 1) == (m > config.tile_m) ? 1 : 0.83;
  return static_cast<double>(waves * config.tile_n) / (of_width * of_sharing);
}

auto candidates(const GemmConfig& given) {
  return ranges::views::cartesian_product(kTileWidths, kClusterHeights) |
         ranges::views::transform([given](const auto& tiling) {
           return with_tiling(given, std::get<0>(tiling), std::get<1>(tiling));
         }) |
         ranges::views::filter(is_possible);
}

}  // namespace

std::vector<GemmConfig> gemm_candidates(const GemmConfig& given) {
  return candidates(given) | ranges::to_vector;
}

absl::StatusOr<GemmConfig> choose_gemm(const GemmConfig& given, i64 m, i64 n, int sms,
                                       const GemmOptions& options) {
  auto allowed = candidates(given) | ranges::views::filter([&](const GemmConfig& config) {
                   return config.cluster_m <= sms &&
                          (options.tile_n == 0 || options.tile_n == config.tile_n) &&
                          (options.cluster_m == 0 || options.cluster_m == config.cluster_m);
                 });
  if (allowed.begin() == allowed.end()) {
    return bad_argument(
        "no kernel has tile_n = %d and cluster_m = %d here: tile_n is 128, 192 or 256 and "
        "cluster_m is 1 or 2, "
        "and tensors that TMA cannot address allow only the smaller ones",
        options.tile_n, options.cluster_m);
  }
  return ranges::min(allowed, {},
                     [&](const GemmConfig& config) { return cost_of(config, m, n, sms); });
}

const char* gemm_source(const GemmConfig& config) {
  return config.block_scaled()
             ? "#include <tilepipe/ops/gemm/block_scaled_kernel.h>\nusing namespace tilepipe;"
             : "#include <tilepipe/ops/gemm/dense_kernel.h>\nusing namespace tilepipe;";
}

std::string gemm_kernel_type(const GemmConfig& c) {
  return absl::StrFormat(
      "%s<GemmConfig{.input = %s, .output = %s, .tile_m = %d, .tile_n = %d, .stages = %d, "
      ".cluster_m = %d, "
      ".cluster_n = %d, .output_slots = %d%s%s%s}>",
      c.block_scaled() ? "BlockScaledGemm" : "DenseGemm", spelling_of(c.input),
      spelling_of(c.output), c.tile_m, c.tile_n, c.stages, c.cluster_m, c.cluster_n, c.output_slots,
      c.tma_operands ? "" : ", .tma_operands = false", c.tma_scales ? "" : ", .tma_scales = false",
      c.tma_output ? "" : ", .tma_output = false");
}

}  // namespace tilepipe::detail
