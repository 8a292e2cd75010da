// `TuningConfig`: one way to build a kernel, and how deterministic mode picks among several without
// timing them.
//
//   std::vector<TuningConfig> configs = {
//       {.parameters = {{"BLOCK_M", 128}, {"BLOCK_N", 64}}, .num_stages = 3, .num_warps = 4},
//       {.parameters = {{"BLOCK_M", 64}, {"BLOCK_N", 128}}, .num_stages = 2, .num_warps = 4}};
//   TILEPIPE_ASSIGN_OR_RETURN(configs, autotune_configs(configs));
#pragma once

#include <atomic>
#include <compare>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/layout/base.h>

// The tuner can keep its results on disk.
#define TILEPIPE_HAS_CACHE_RESULTS 1

namespace tilepipe {

struct TuningConfig {
  using Value = std::variant<i64, std::string>;

  std::map<std::string, Value> parameters = {};
  int num_stages = 0;  // 0 is unstated.
  int num_warps = 0;

  // None where the parameter is missing or is text.
  std::optional<i64> integer(const std::string& name) const;

  friend bool operator==(const TuningConfig&, const TuningConfig&) = default;
};

// "BLOCK_M=128 BLOCK_N=64 num_stages=3 num_warps=4"
std::string to_string(const TuningConfig& config);

// A stand-in for shared memory, not a count of bytes. Compared in the order of its members.
struct ConfigCost {
  i64 footprint = 1;  // The stages times every integer parameter named BLOCK..., saturating.
  i64 warps = 1;

  friend auto operator<=>(const ConfigCost&, const ConfigCost&) = default;
};

ConfigCost estimate_config_cost(const TuningConfig& config);

// The first config that has NAME equal to each variable TILEPIPE_AUTOTUNE_<NAME> whose NAME starts
// with BLOCK. None without such a variable or without a match. A value that is no integer is an
// error.
absl::StatusOr<std::optional<TuningConfig>> filter_configs_by_block_sizes(
    std::span<const TuningConfig> configs);

// The configs that a tuner may choose from. That is all of them, unless deterministic mode is on
// and TILEPIPE_CACHE_AUTOTUNING is not 1. Then it is one: the filter's match, or else the earliest
// of the cheapest.
absl::StatusOr<std::vector<TuningConfig>> autotune_configs(std::vector<TuningConfig> configs);

namespace detail {

// Whether this process has said that cached tuning can be turned on.
extern std::atomic<bool> autotune_warning_issued;

// Whether deterministic mode rules out both timing and the table.
bool tuning_is_forbidden();

// The last steps of `autotune_configs`: warns, and gives the index of the filter's match.
// `miss_reported` keeps one list from warning twice of a filter that matches nothing.
absl::StatusOr<std::optional<size_t>> filter_and_warn(std::span<const TuningConfig> configs,
                                                      std::atomic<bool>& miss_reported);

}  // namespace detail
}  // namespace tilepipe
