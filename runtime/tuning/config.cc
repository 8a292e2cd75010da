#include <algorithm>
#include <cstdlib>
#include <limits>
#include <string_view>
#include <unistd.h>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/tuning/config.h>
#include <tilepipe/runtime/tuning/mode.h>
#include <tilepipe/runtime/tuning/warning.h>

namespace tilepipe {
namespace {

constexpr std::string_view kVariablePrefix = "TILEPIPE_AUTOTUNE_";
constexpr std::string_view kBlockPrefix = "BLOCK";

using Filter = std::map<std::string, i64>;

absl::StatusOr<Filter> read_filter() {
  Filter filter;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    std::string_view text = *entry;
    if (!text.starts_with(kVariablePrefix)) continue;
    text.remove_prefix(kVariablePrefix.size());
    const size_t equals = text.find('=');
    if (!text.starts_with(kBlockPrefix) || equals >= text.size() - 1) continue;
    const std::string name(text.substr(0, equals));
    const std::string value(text.substr(equals + 1));
    if (!absl::SimpleAtoi(value, &filter[name])) {
      return bad_argument("TILEPIPE_AUTOTUNE_%s is '%s'; it must be an integer",
                          absl::CEscape(name), absl::CEscape(value));
    }
  }
  return filter;
}

std::optional<size_t> first_match(std::span<const TuningConfig> configs, const Filter& filter) {
  const auto match = std::ranges::find_if(configs, [&](const TuningConfig& config) {
    return std::ranges::all_of(
        filter, [&](const auto& wanted) { return config.integer(wanted.first) == wanted.second; });
  });
  if (filter.empty() || match == configs.end()) return std::nullopt;
  return match - configs.begin();
}

i64 saturating_product(i64 a, i64 b) {
  i64 product = 0;
  if (!__builtin_mul_overflow(a, b, &product)) return product;
  return (a < 0) == (b < 0) ? std::numeric_limits<i64>::max() : std::numeric_limits<i64>::min();
}

}  // namespace

std::optional<i64> TuningConfig::integer(const std::string& name) const {
  const auto found = parameters.find(name);
  if (found == parameters.end() || !std::holds_alternative<i64>(found->second)) return std::nullopt;
  return std::get<i64>(found->second);
}

std::string to_string(const TuningConfig& config) {
  std::vector<std::string> words;
  for (const auto& [name, value] : config.parameters) {
    const i64* number = std::get_if<i64>(&value);
    words.push_back(
        number != nullptr
            ? absl::StrCat(name, "=", *number)
            : absl::StrCat(name, "='", absl::CEscape(std::get<std::string>(value)), "'"));
  }
  if (config.num_stages != 0) words.push_back(absl::StrCat("num_stages=", config.num_stages));
  if (config.num_warps != 0) words.push_back(absl::StrCat("num_warps=", config.num_warps));
  return absl::StrJoin(words, " ");
}

ConfigCost estimate_config_cost(const TuningConfig& config) {
  ConfigCost cost{std::max(config.num_stages, 1), std::max(config.num_warps, 1)};
  for (const auto& [name, value] : config.parameters) {
    if (name.starts_with(kBlockPrefix) && std::holds_alternative<i64>(value))
      cost.footprint = saturating_product(cost.footprint, std::get<i64>(value));
  }
  return cost;
}

absl::StatusOr<std::optional<TuningConfig>> filter_configs_by_block_sizes(
    std::span<const TuningConfig> configs) {
  TILEPIPE_ASSIGN_OR_RETURN(const Filter filter, read_filter());
  const std::optional<size_t> match = first_match(configs, filter);
  return match ? std::optional(configs[*match]) : std::nullopt;
}

absl::StatusOr<std::vector<TuningConfig>> autotune_configs(std::vector<TuningConfig> configs) {
  if (configs.empty() || !detail::tuning_is_forbidden()) return configs;
  std::atomic<bool> miss_reported = false;
  TILEPIPE_ASSIGN_OR_RETURN(const std::optional<size_t> match,
                            detail::filter_and_warn(configs, miss_reported));
  return std::vector{match ? configs[*match]
                           : *std::ranges::min_element(configs, {}, estimate_config_cost)};
}

namespace detail {

std::atomic<bool> autotune_warning_issued = false;

bool tuning_is_forbidden() {
  if (!use_deterministic_mode()) return false;
  const char* cached = std::getenv("TILEPIPE_CACHE_AUTOTUNING");
  return cached == nullptr || std::string_view(cached) != "1";
}

absl::StatusOr<std::optional<size_t>> filter_and_warn(std::span<const TuningConfig> configs,
                                                      std::atomic<bool>& miss_reported) {
  if (!autotune_warning_issued.exchange(true)) {
    tuning_warning(
        "deterministic mode chooses kernels without tuning; set TILEPIPE_CACHE_AUTOTUNING=1 to "
        "tune once and repeat the stored choice");
  }
  TILEPIPE_ASSIGN_OR_RETURN(const Filter filter, read_filter());
  const std::optional<size_t> match = first_match(configs, filter);
  if (!match && !filter.empty() && !miss_reported.exchange(true)) {
    tuning_warning(absl::StrFormat(
        "no configuration matches %s from the TILEPIPE_AUTOTUNE_ variables; the cheapest is used",
        absl::StrJoin(filter, " ", absl::PairFormatter("="))));
  }
  return match;
}

}  // namespace detail
}  // namespace tilepipe
