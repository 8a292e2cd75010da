#include <algorithm>
#include <tuple>

#include <tilepipe/runtime/sim/bank_conflicts.h>

namespace tilepipe::sim {
namespace {

constexpr u32 kBanks = 32;
constexpr u32 kBankBytes = 4;

// Lanes that want the same word share a pass.
u64 passes_for(std::vector<u32>& words) {
  std::ranges::sort(words);
  words.erase(std::unique(words.begin(), words.end()), words.end());
  std::array<u64, kBanks> demand{};
  for (const u32 word : words) ++demand[word % kBanks];
  return std::ranges::max(demand);
}

}  // namespace

void BankCounter::add(const void* warp, int lane, u32 address, u32 bytes, Site site) {
  open_[warp][{site.file, site.line}][static_cast<size_t>(lane)].push_back({address, bytes});
}

// The banks serve 128 bytes at once: a whole warp of words, or a half or a quarter of wider
// accesses.
u64 BankCounter::conflicts_of(const Lanes& lanes, size_t turn) {
  u32 widest = kBankBytes;
  for (const auto& lane : lanes) {
    if (turn < lane.size()) widest = std::max(widest, lane[turn].bytes);
  }
  const size_t together = kBanks * kBankBytes / widest;
  u64 conflicts = 0;
  for (size_t first = 0; first < lanes.size(); first += together) {
    std::vector<u32> words;
    for (const auto& lane : std::span(lanes).subspan(first, together)) {
      if (turn >= lane.size()) continue;
      for (u32 at = 0; at < lane[turn].bytes; at += kBankBytes)
        words.push_back((lane[turn].address + at) / kBankBytes);
    }
    if (!words.empty()) conflicts += passes_for(words) - 1;
  }
  return conflicts;
}

void BankCounter::close(const void* warp) {
  const auto closed = open_.extract(warp);
  if (!closed) return;
  for (const auto& [line, lanes] : closed.mapped()) {
    Timeline::BankUse& use = totals_[line];
    const size_t turns =
        std::ranges::max_element(lanes, {}, &std::vector<LaneAccess>::size)->size();
    use.accesses += turns;
    for (size_t turn = 0; turn < turns; ++turn) use.conflicts += conflicts_of(lanes, turn);
  }
}

std::vector<Timeline::BankUse> BankCounter::totals() const {
  std::vector<Timeline::BankUse> result;
  result.reserve(totals_.size());
  for (const auto& [line, use] : totals_) {
    result.push_back({std::string(line.first), line.second, use.accesses, use.conflicts});
  }
  std::ranges::sort(result, [](const auto& a, const auto& b) {
    return std::tie(b.conflicts, a.file, a.line) < std::tie(a.conflicts, b.file, b.line);
  });
  return result;
}

}  // namespace tilepipe::sim
