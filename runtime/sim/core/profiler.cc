#include <algorithm>
#include <bit>
#include <span>

#include <tilepipe/runtime/sim/core/profiler.h>

namespace tilepipe::sim {
namespace {

constexpr u32 kBanks = 32;
constexpr u32 kBankBytes = 4;
constexpr u64 kSectorBytes = 32;

// Lanes that want the same word share a pass.
u64 passes_for(std::vector<u64>& words) {
  std::ranges::sort(words);
  words.erase(std::unique(words.begin(), words.end()), words.end());
  std::array<u64, kBanks> demand{};
  for (const u64 word : words) ++demand[word % kBanks];
  return std::ranges::max(demand);
}

}  // namespace

void Profiler::add_mma(const Culprit& who, const isa::MmaOp& op, int m) {
  Profile::Counts& counts = at(who.role, who.site);
  ++counts.mma_instructions;
  counts.mma_flops += 2 * m * op.n * op.k;
}

void Profiler::add_opcode(const char* role, const Profile::Opcode& opcode) {
  const auto [entry, added] =
      opcodes_[role].try_emplace({opcode.name, opcode.file, opcode.line}, opcode);
  if (added) return;
  entry->second.warp_instructions += opcode.warp_instructions;
  entry->second.executed |= opcode.executed;
}

void Profiler::add_access(const Thread& thread, const isa::detail::MemoryOperand& operand,
                          Site site) {
  open_[thread.warp][{&at(thread.role, site), thread.instruction, operand.space}][thread.lane()]
      .push_back({operand.address, operand.bytes});
}

// The banks serve 128 bytes at once: a whole warp of words, or a half or a quarter of wider
// accesses.
void Profiler::count_shared(const Lanes& lanes, size_t turn, Profile::Counts& counts) {
  u32 widest = kBankBytes;
  for (const auto& lane : lanes) {
    if (turn < lane.size()) widest = std::max(widest, lane[turn].bytes);
  }
  const size_t together = kBanks * kBankBytes / widest;
  ++counts.shared_accesses;
  for (size_t first = 0; first < lanes.size(); first += together) {
    std::vector<u64> words;
    for (const auto& lane : std::span(lanes).subspan(first, together)) {
      if (turn >= lane.size()) continue;
      for (u32 at = 0; at < lane[turn].bytes; at += kBankBytes)
        words.push_back((lane[turn].address + at) / kBankBytes);
    }
    if (!words.empty()) counts.bank_conflicts += passes_for(words) - 1;
  }
}

// An access is aligned to its size, so it lies in one sector.
void Profiler::count_global(const Lanes& lanes, size_t turn, Profile::Counts& counts) {
  std::map<u64, u64> used;  // Each sector's bytes, as bits.
  for (const auto& lane : lanes) {
    if (turn >= lane.size()) continue;
    const auto [address, bytes] = lane[turn];
    used[address / kSectorBytes] |= ((u64{1} << bytes) - 1) << address % kSectorBytes;
  }
  counts.global_sectors += used.size();
  for (const auto& [sector, bytes] : used) counts.global_bytes += std::popcount(bytes);
}

void Profiler::close(const Warp& warp) {
  const auto closed = open_.extract(&warp);
  if (!closed) return;
  for (const auto& [instruction, lanes] : closed.mapped()) {
    const auto& [counts, identity, space] = instruction;
    const size_t turns =
        std::ranges::max_element(lanes, {}, &std::vector<LaneAccess>::size)->size();
    for (size_t turn = 0; turn < turns; ++turn)
      (space == AddressSpace::kShared ? count_shared : count_global)(lanes, turn, *counts);
  }
}

std::vector<Timeline::BankUse> Profiler::bank_use() const {
  std::map<std::pair<std::string_view, int>, Profile::Counts> of_all_roles;
  for (const auto& [place, counts] : lines_) {
    if (counts.shared_accesses > 0) of_all_roles[{get<1>(place), get<2>(place)}] += counts;
  }
  std::vector<Timeline::BankUse> result;
  result.reserve(of_all_roles.size());
  for (const auto& [line, counts] : of_all_roles) {
    result.push_back(
        {std::string(line.first), line.second, counts.shared_accesses, counts.bank_conflicts});
  }
  std::ranges::stable_sort(result, std::greater(), &Timeline::BankUse::conflicts);
  return result;
}

std::vector<Profile::Role> Profiler::roles() const {
  std::vector<Profile::Role> roles;
  for (const auto& [place, counts] : lines_) {
    const auto& [role, file, line] = place;
    if (roles.empty() || roles.back().name != role) roles.emplace_back().name = role;
    roles.back().counts += counts;
    roles.back().lines.push_back({std::string(file), line, counts});
  }
  for (Profile::Role& role : roles) {
    std::ranges::stable_sort(role.lines, std::greater(), [](const Profile::Line& line) {
      return line.counts.warp_instructions;
    });
    if (const auto found = opcodes_.find(role.name); found != opcodes_.end()) {
      for (const auto& [key, opcode] : found->second) role.opcodes.push_back(opcode);
    }
  }
  return roles;
}

}  // namespace tilepipe::sim
