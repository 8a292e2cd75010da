#include "listing.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <optional>
#include <set>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

namespace tilepipe::timing {
namespace {

struct Listed {
  std::string opcode;
  bool conditional = false;
  std::string label = {};  // Where a branch goes.
  std::optional<int> target = {};

  bool has(const char* part) const { return absl::StrContains(opcode, part); }
  bool exits() const { return opcode.starts_with("EXIT"); }
  // Of a global access of that kind. Those below a word count as none.
  int bytes(const char* kind) const {
    if (!opcode.starts_with(kind) || has(".U8") || has(".S8") || has(".U16") || has(".S16"))
      return 0;
    return has(".128") ? 16 : has(".64") ? 8 : 4;
  }
};

// An instruction's line is like "/*00f0*/  @P0 BRA `(.L_x_3) ;".
std::vector<Listed> instructions_in(const std::string& listing) {
  std::vector<Listed> code;
  std::map<std::string, int> labels;
  for (const absl::string_view line : absl::StrSplit(listing, '\n')) {
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t,;:`()"), absl::SkipEmpty());
    if (words.size() == 1 && absl::EndsWith(line, ":"))
      labels[words[0]] = static_cast<int>(code.size());
    if (words.size() < 2 || !words[0].starts_with("/*") || !absl::EndsWith(line, ";")) continue;
    const bool guarded = words[1].starts_with('@') && words.size() > 2;
    Listed& in = code.emplace_back(Listed{words[guarded ? 2 : 1], guarded});
    if (!in.opcode.starts_with("BRA")) continue;
    in.label = words.back();
    in.conditional = words.size() > 3;
  }
  for (Listed& in : code) {
    if (const auto found = labels.find(in.label); found != labels.end()) in.target = found->second;
  }
  return code;
}

// The fewest instructions from the first of a loop to its last, with all its MMAs and barriers.
int shortest_pass(const std::vector<Listed>& code, int first, int last) {
  const auto is_needed = [](const Listed& in) { return in.has("GMMA.") || in.has("SYNCS."); };
  std::vector<int> rest(last + 1, 1);
  for (int at = last - 1; at >= first; --at) {
    const int target = code[at].target.value_or(at);
    const bool skips =
        target > at && target <= last && std::none_of(&code[at], &code[target], is_needed);
    const int taken = rest[skips ? target : at + 1];
    rest[at] = 1 + (code[at].conditional ? std::min(taken, rest[at + 1]) : taken);
  }
  return rest[first];
}

}  // namespace

absl::StatusOr<std::string> disassemble(const std::string& cubin) {
  constexpr int kNoSuchCommand = 127;
  // The child inherits it, so no file is left behind.
  const int file = memfd_create("cubin", 0);
  if (file < 0) return absl::InternalError("cannot make a file for nvdisasm");
  const absl::Cleanup closer = [file] { close(file); };
  if (write(file, cubin.data(), cubin.size()) != std::ssize(cubin))
    return absl::InternalError("cannot write a file for nvdisasm");
  const std::string command = absl::StrFormat("nvdisasm --print-code /proc/self/fd/%d 2>&1", file);
  // NOLINTNEXTLINE(bugprone-command-processor): the command holds no text of the user's.
  FILE* output = popen(command.c_str(), "r");
  if (output == nullptr) return absl::InternalError("cannot start nvdisasm");
  std::string listing;
  std::array<char, 4096> part{};
  while (std::fgets(part.data(), part.size(), output) != nullptr) listing += part.data();
  const int status = pclose(output);
  if (status == 0) return listing;
  if (WIFEXITED(status) && WEXITSTATUS(status) == kNoSuchCommand)
    return absl::NotFoundError("there is no nvdisasm on PATH");
  return absl::InternalError("nvdisasm failed: " + listing.substr(0, listing.find('\n')));
}

absl::StatusOr<int> main_loop_length(const std::string& listing) {
  const std::vector<Listed> code = instructions_in(listing);
  std::optional<int> shortest;
  for (int last = 0; last < std::ssize(code); ++last) {
    const int first = code[last].target.value_or(last);
    const auto holds = [&](const char* part) {
      return std::any_of(&code[first], &code[last], [&](const Listed& in) { return in.has(part); });
    };
    if (first < last && holds("GMMA.") && holds("SYNCS.ARRIVE") &&
        std::ranges::none_of(&code[first], &code[last], &Listed::exits)) {
      const int length = shortest_pass(code, first, last);
      shortest = std::min(shortest.value_or(length), length);
    }
  }
  if (!shortest) return absl::InternalError("the listing has no main loop");
  return *shortest;
}

absl::StatusOr<int> path_length(const std::string& listing, int loaded_bytes, int stored_bytes) {
  const std::vector<Listed> code = instructions_in(listing);
  using Place = std::array<int, 3>;  // An instruction, and the bytes yet to load and to store.
  std::set<Place> seen;
  std::vector<Place> front{{0, loaded_bytes, stored_bytes}};
  for (int length = 1; !front.empty(); ++length) {
    for (const Place& place : std::exchange(front, {})) {
      if (place[0] >= std::ssize(code) || !seen.insert(place).second) continue;
      const Listed& in = code[place[0]];
      const int to_load = std::max(place[1] - in.bytes("LDG"), 0);
      const int to_store = std::max(place[2] - in.bytes("STG"), 0);
      if (in.exits() && to_load == 0 && to_store == 0) return length;
      if (in.target) front.push_back({*in.target, to_load, to_store});
      if (in.conditional || !(in.target || in.exits() || in.has("RET")))
        front.push_back({place[0] + 1, to_load, to_store});
    }
  }
  return absl::InternalError(absl::StrFormat(
      "the listing has no path that loads %d bytes and stores %d", loaded_bytes, stored_bytes));
}

}  // namespace tilepipe::timing
