#include <array>

#include <tilepipe/ops/gemm/options.h>

namespace tilepipe {

std::string name_of(Schedule schedule) {
  constexpr std::array kNames{"cooperative", "ping-pong", "swapped"};
  return schedule <= Schedule::kSwapped ? kNames[static_cast<size_t>(schedule)] : "unknown";
}

std::string to_string(const GemmTiling& t) {
  const auto number = [](int value) { return value == 0 ? "*" : std::to_string(value); };

  std::string text =
      absl::StrFormat("%s %sx%sx%s, %s stages, cluster %sx%s",
                      t.schedule ? name_of(*t.schedule) : "*", number(t.tile_m), number(t.tile_n),
                      number(t.tile_k), number(t.stages), number(t.cluster_m), number(t.cluster_n));
  const auto add = [&](bool wanted, const std::string& part) { text += wanted ? ", " + part : ""; };
  add(t.split_k != 0 && t.split_k != 1, "K in " + number(t.split_k));
  add(t.blocks_per_sm != 0 && t.blocks_per_sm != 1, number(t.blocks_per_sm) + " per SM");
  add(t.split_tail == true, "split tail");
  add(t.repack == true, "repacked");
  add(t.zigzag == true, "zigzag");
  add(t.band_rows != 0 && t.band_rows != TileSchedule::kBandRows,
      "bands of " + number(t.band_rows));
  add(t.evict_weights == true, "evicts B");
  add(t.lead.value_or(-1) != -1, absl::StrFormat("lead %d", t.lead.value_or(-1)));
  add(t.steal_work == true, "steals work");
  return text;
}

}  // namespace tilepipe
