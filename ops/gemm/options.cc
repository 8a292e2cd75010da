#include <array>

#include <tilepipe/ops/gemm/options.h>

namespace tilepipe {

std::string name_of(Schedule schedule) {
  constexpr std::array kNames{"cooperative", "ping-pong", "swapped"};
  return schedule <= Schedule::kSwapped ? kNames[static_cast<size_t>(schedule)] : "unknown";
}

std::string to_string(const GemmTiling& t) {
  const auto number = [](int value) { return value == 0 ? "*" : std::to_string(value); };

  return absl::StrFormat(
      "%s %sx%sx%s, %s stages, cluster %sx%s%s%s", t.schedule ? name_of(*t.schedule) : "*",
      number(t.tile_m), number(t.tile_n), number(t.tile_k), number(t.stages), number(t.cluster_m),
      number(t.cluster_n), t.split_k == 0 || t.split_k == 1 ? "" : ", K in " + number(t.split_k),
      t.zigzag.value_or(false) ? ", zigzag" : "");
}

}  // namespace tilepipe
