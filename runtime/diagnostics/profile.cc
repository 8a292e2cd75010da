#include <algorithm>
#include <array>
#include <map>

#include <absl/strings/str_format.h>
#include <nlohmann/json.hpp>

#include <tilepipe/runtime/diagnostics/profile.h>

namespace tilepipe {
namespace {

using Json = nlohmann::ordered_json;
using Counts = Profile::Counts;

constexpr int kProfileVersion = 1;
constexpr size_t kWorstInJson = 10;
constexpr size_t kWorstInSummary = 3;
constexpr u64 kSectorBytes = 32;

constexpr std::array<std::pair<const char*, u64 Counts::*>, 9> kFields{{
    {"warp_instructions", &Counts::warp_instructions},
    {"mma_instructions", &Counts::mma_instructions},
    {"mma_flops", &Counts::mma_flops},
    {"tma_load_bytes", &Counts::tma_load_bytes},
    {"tma_store_bytes", &Counts::tma_store_bytes},
    {"global_sectors", &Counts::global_sectors},
    {"global_bytes", &Counts::global_bytes},
    {"shared_accesses", &Counts::shared_accesses},
    {"bank_conflicts", &Counts::bank_conflicts},
}};
static_assert(kFields.size() * sizeof(u64) == sizeof(Counts));

// The ways in which a line can be among the worst.
struct Cost {
  const char* key;
  const char* unit;
  u64 (*of)(const Counts&);
};
constexpr std::array kCosts{
    Cost{"warp_instructions", "warp instructions",
         [](const Counts& c) { return c.warp_instructions; }},
    Cost{"unused_global_bytes", "unused bytes of global sectors",
         [](const Counts& c) { return c.global_sectors * kSectorBytes - c.global_bytes; }},
    Cost{"bank_conflicts", "bank conflicts", [](const Counts& c) { return c.bank_conflicts; }},
};

std::vector<Profile::Line> worst_lines(const Profile::Role& role, const Cost& cost, size_t most) {
  std::vector<Profile::Line> lines = role.lines;
  const auto cost_of = [&](const Profile::Line& line) { return cost.of(line.counts); };
  std::erase_if(lines, [&](const Profile::Line& line) { return cost_of(line) == 0; });
  std::ranges::stable_sort(lines, std::greater(), cost_of);
  lines.resize(std::min(lines.size(), most));
  return lines;
}

void add_counts(const Counts& counts, Json& json) {
  for (const auto& [name, field] : kFields) json[name] = counts.*field;
}

Json json_of(const Profile::Role& role) {
  Json json{{"role", role.name}};
  add_counts(role.counts, json);
  std::map<std::string, u64> opcodes;
  for (const Profile::Opcode& opcode : role.opcodes)
    opcodes[opcode.name] += opcode.warp_instructions;
  json["opcodes"] = opcodes;
  for (const Cost& cost : kCosts) {
    Json& lines = json["worst_lines"][cost.key] = Json::array();
    for (const Profile::Line& line : worst_lines(role, cost, kWorstInJson))
      lines.push_back({{"file", line.file}, {"line", line.line}, {"count", cost.of(line.counts)}});
  }
  return json;
}

std::string text_of(const Counts& c) {
  std::string text = absl::StrFormat("%d warp instructions", c.warp_instructions);
  if (c.mma_instructions > 0)
    absl::StrAppendFormat(&text, "; %d MMAs of %d FLOP in all", c.mma_instructions, c.mma_flops);
  if (c.tma_load_bytes > 0) absl::StrAppendFormat(&text, "; TMA loads %d bytes", c.tma_load_bytes);
  if (c.tma_store_bytes > 0)
    absl::StrAppendFormat(&text, "; TMA stores %d bytes", c.tma_store_bytes);
  if (c.global_sectors > 0) {
    absl::StrAppendFormat(&text, "; %d global sectors, %d%% used", c.global_sectors,
                          100 * c.global_bytes / (c.global_sectors * kSectorBytes));
  }
  if (c.shared_accesses > 0) {
    absl::StrAppendFormat(&text, "; %d bank conflicts in %d shared accesses", c.bank_conflicts,
                          c.shared_accesses);
  }
  return text;
}

}  // namespace

Counts& Profile::Counts::operator+=(const Counts& other) {
  for (const auto& [name, field] : kFields) this->*field += other.*field;
  return *this;
}

Counts Profile::total() const {
  Counts sum;
  for (const Role& role : roles) sum += role.counts;
  return sum;
}

std::string Profile::summary() const {
  std::string text = absl::StrFormat("%s, %d blocks of %d threads: %d warp instructions\n", kernel,
                                     blocks, threads, total().warp_instructions);
  for (const Role& role : roles) {
    absl::StrAppendFormat(&text, "  %s: %s\n",
                          role.name.empty() ? "no role" : "'" + role.name + "'",
                          text_of(role.counts));
    for (const Cost& cost : kCosts) {
      for (const Line& line : worst_lines(role, cost, kWorstInSummary)) {
        absl::StrAppendFormat(&text, "    %s:%d: %d %s\n", line.file, line.line,
                              cost.of(line.counts), cost.unit);
      }
    }
  }
  return text;
}

std::string to_json(std::span<const Profile> launches) {
  Counts all;
  for (const Profile& launch : launches) all += launch.total();
  Json json{{"version", kProfileVersion}};
  add_counts(all, json);
  json["launches"] = Json::array();
  for (const Profile& launch : launches) {
    Json entry{{"kernel", launch.kernel}, {"blocks", launch.blocks}, {"threads", launch.threads}};
    add_counts(launch.total(), entry);
    entry["roles"] = Json::array();
    for (const Profile::Role& role : launch.roles) entry["roles"].push_back(json_of(role));
    json["launches"].push_back(std::move(entry));
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tilepipe
