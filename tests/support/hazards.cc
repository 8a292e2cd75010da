#include "tests/support/hazards.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

namespace tilepipe::testing {
namespace {

using absl::StrContains;

struct Instruction {
  std::string text;
  std::string opcode;
  std::vector<std::string> operands;
  bool guarded = false;
  // As bits: the scoreboard that tells when its result is there, and those that it waits for.
  unsigned signals = 0;
  unsigned awaits = 0;
  std::vector<size_t> next;

  bool is(const char* name) const { return opcode.starts_with(name); }
  bool is_mma() const { return StrContains(opcode, "GMMA"); }
};
using Code = std::vector<Instruction>;

Instruction parse_instruction(const std::string& line, const std::string& upper_word) {
  Instruction in;
  const size_t start = line.find("*/") + 2;
  in.text = line.substr(start, line.find(';') - start);
  absl::StripAsciiWhitespace(&in.text);
  in.operands = absl::StrSplit(in.text, absl::ByAnyChar(" ,"), absl::SkipEmpty());
  in.guarded = in.text.starts_with('@');
  in.opcode = in.operands[in.guarded ? 1 : 0];
  in.operands.erase(in.operands.begin(), in.operands.begin() + (in.guarded ? 2 : 1));
  const auto control = std::stoull(upper_word.substr(upper_word.find("0x")), nullptr, 16) >> 41;
  in.signals = 1U << (control >> 5 & 7) & 63;
  in.awaits = control >> 11 & 63;
  return in;
}

Code parse(const std::string& listing) {
  Code code;
  std::map<std::string, size_t> labels;
  const std::vector<std::string> lines = absl::StrSplit(listing, '\n');
  for (size_t i = 0; i + 1 < lines.size(); ++i) {
    if (lines[i].ends_with(':'))
      labels["`(" + lines[i].substr(0, lines[i].size() - 1) + ")"] = code.size();
    if (StrContains(lines[i], ";") && StrContains(lines[i], "/* 0x"))
      code.push_back(parse_instruction(lines[i], lines[i + 1]));
  }
  for (size_t i = 0; i < code.size(); ++i) {
    Instruction& in = code[i];
    if (in.is("BRA")) in.next.push_back(labels.at(in.operands.back()));
    const bool leaves = in.is("EXIT") || in.is("RET") || (in.is("BRA") && in.operands.size() == 1);
    if ((!leaves || in.guarded) && i + 1 < code.size()) in.next.push_back(i + 1);
  }
  return code;
}

// Follows every path from after an instruction. `step` gives the state after each instruction, or
// nothing to end the path there.
void follow(const Code& code, size_t from, unsigned state,
            absl::FunctionRef<std::optional<unsigned>(size_t at, unsigned state)> step) {
  std::set<std::pair<size_t, unsigned>> seen;
  for (std::vector open{std::pair(from, state)}; !open.empty();) {
    const auto [at, before] = open.back();
    open.pop_back();
    for (const size_t next : code[at].next) {
      if (!seen.emplace(next, before).second) continue;
      if (const std::optional<unsigned> after = step(next, before)) open.emplace_back(next, *after);
    }
  }
}

bool is_wait(const Instruction& in) { return in.is("SYNCS.PHASECHK"); }
bool is_arrival(const Instruction& in) { return in.is("SYNCS.ARRIVE"); }

// A release branches around its fence only in a thread that has made no load.
bool is_fence(const Code& code, size_t at) {
  const Instruction& in = code[code[at].is("BRA") && code[at].guarded ? at + 1 : at];
  return in.is("MEMBAR") || in.is("FENCE");
}

// The loads that follow a barrier's wait with no arrival between, each with the arrivals that come
// before its own stage's: one if a running MMA still holds the stage before.
std::map<size_t, unsigned> loads_of_stages(const Code& code) {
  std::set<size_t> waits_ahead;
  for (size_t i = 0; i < code.size(); ++i) {
    if (!code[i].is_mma()) continue;
    follow(code, i, 0, [&](size_t at, unsigned state) {
      if (is_wait(code[at])) waits_ahead.insert(at);
      return is_arrival(code[at]) || code[at].is("WARPGROUP.DEPBAR") ? std::nullopt
                                                                     : std::optional(state);
    });
  }
  const bool has_tensor_memory =
      std::ranges::any_of(code, [](const Instruction& in) { return in.is("UTC"); });
  std::map<size_t, unsigned> loads;
  for (size_t i = 0; i < code.size(); ++i) {
    if (!is_wait(code[i])) continue;
    follow(code, i, 0, [&](size_t at, unsigned state) {
      // With tensor memory, the word that all lanes load is its address, and is of no stage.
      const bool is_address = has_tensor_memory && StrContains(code[at].text, "[UR");
      if (code[at].is("LDS") && !is_address) loads[at] |= waits_ahead.contains(i) ? 1 : 0;
      return is_arrival(code[at]) ? std::nullopt : std::optional(state);
    });
  }
  return loads;
}

// Shared loads return in order, so one is over once it or any later one has been waited for.
void find_pending_loads(const Code& code, std::set<std::string>& hazards) {
  constexpr unsigned kMayPass = 64;  // Beside the scoreboards' bits.
  for (const auto& [load, earlier_stages] : loads_of_stages(code)) {
    const std::string& text = code[load].text;
    follow(code, load, code[load].signals | earlier_stages * kMayPass,
           [&](size_t at, unsigned state) -> std::optional<unsigned> {
             const Instruction& in = code[at];
             const unsigned counted = in.is("DEPBAR") ? 1U << (in.operands[0][2] - '0') : 0;
             if (((in.awaits | counted) & state) != 0 || is_fence(code, at)) return std::nullopt;
             if (in.is("LDS")) return state | in.signals;
             if (!is_arrival(in)) return state;
             if ((state & kMayPass) != 0) return state - kMayPass;
             hazards.insert(absl::StrFormat("'%s' is pending at '%s'", text, in.text));
             return std::nullopt;
           });
  }
}

// The first of some registers, and their count.
using Registers = std::pair<int, int>;

Registers registers_at(const std::string& operand, int count) {
  const bool is_register =
      operand.size() > 1 && operand[0] == 'R' && absl::ascii_isdigit(operand[1]);
  return is_register ? Registers{std::stoi(operand.substr(1)), count} : Registers{0, 0};
}

Registers written_by(const Instruction& in) {
  if (in.operands.empty() || in.is_mma()) return {0, 0};
  const auto has = [&](const char* part) { return StrContains(in.opcode, part); };
  const int count =
      has(".128") || (has("LDSM") && in.opcode.ends_with(".4"))                                 ? 4
      : has(".64") || has(".WIDE") || has("CS2R") || (has("LDSM") && in.opcode.ends_with(".2")) ? 2
                                                                                                : 1;
  // These give a predicate first.
  const bool second =
      in.is("SHFL") || in.is("ATOM") || (in.is("LOP3") && in.operands[0].starts_with('P'));
  return registers_at(in.operands[second ? 1 : 0], count);
}

void find_writes_in_flight(const Code& code, std::set<std::string>& hazards) {
  constexpr unsigned kOldest = 8;
  const auto commits = [](const Instruction& in) {
    return in.is_mma() && StrContains(in.text, "gsb0") ? 1U : 0U;
  };
  for (size_t i = 0; i < code.size(); ++i) {
    const Instruction& mma = code[i];
    if (!mma.is_mma()) continue;
    std::vector<Registers> read{registers_at(mma.operands[1], 4)};
    // After D, A and the descriptors comes C, and then any metadata.
    const auto descriptors = std::ranges::find_if(
        mma.operands, [](const std::string& x) { return x.starts_with("gdesc"); });
    for (auto operand = std::min(descriptors + 2, mma.operands.end());
         operand != mma.operands.end(); ++operand)
      read.push_back(registers_at(*operand, 1));
    // The state is the count of groups that have been committed since.
    follow(code, i, commits(mma), [&](size_t at, unsigned groups) -> std::optional<unsigned> {
      const Instruction& in = code[at];
      if (in.is("WARPGROUP.DEPBAR") && groups > std::stoul(in.operands.back(), nullptr, 16))
        return std::nullopt;
      const auto [first, count] = written_by(in);
      for (const auto& [start, length] : read) {
        if (std::max(first, start) < std::min(first + count, start + length))
          hazards.insert(absl::StrFormat("'%s' writes what '%s' reads", in.text, mma.text));
      }
      return std::min(groups + commits(in), kOldest);
    });
  }
}

}  // namespace

std::string hazards_in(const std::string& listing) {
  const Code code = parse(listing);
  if (code.empty()) return "the listing has no instructions";
  std::set<std::string> hazards;
  find_pending_loads(code, hazards);
  find_writes_in_flight(code, hazards);
  std::string text;
  for (const std::string& hazard : hazards) text += hazard + "\n";
  return text;
}

}  // namespace tilepipe::testing
