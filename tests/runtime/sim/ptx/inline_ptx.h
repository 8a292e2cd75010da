// The instructions in the `asm` statements of runtime/isa, as the preprocessor gives them to a
// GPU's compiler.
#pragma once

#include <algorithm>
#include <regex>
#include <set>
#include <string>

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "tests/support/program.h"

namespace tilepipe::testing {

struct InlinePtx {
  std::string file;  // From "runtime/isa" on.
  int line = 0;
  int last_line = 0;
  std::string opcode;  // Up to its first operand's text, if the C++ code spells the rest.

  friend auto operator<=>(const InlinePtx&, const InlinePtx&) = default;
};

inline std::string below_root(const std::string& file) {
  const size_t start = file.find("runtime/isa/");
  return start == std::string::npos ? "" : file.substr(start);
}

// `rest` starts inside the brackets of an `asm`.
inline void add_opcodes(std::string_view rest, InlinePtx place, std::set<InlinePtx>& all) {
  // No text of a statement has a bracket before a semicolon.
  const std::string_view whole = rest.substr(0, rest.find(");"));
  place.last_line = place.line + static_cast<int>(std::ranges::count(whole, '\n'));
  std::string text;
  while ((rest = rest.substr(rest.find_first_not_of(" \n"))).starts_with('"')) {
    const size_t end = rest.find('"', 1);
    text += rest.substr(1, end - 1);
    rest.remove_prefix(end + 1);
  }
  REQUIRE_MESSAGE(rest[0] != '#', "a line marker splits the statement at ", place.file, ":",
                  place.line);
  // After any brace, comment mark, label and guard.
  static const std::regex kOpcode(R"(^[{ /]*(?:[A-Z]+: )?(?:@\S+ )?([a-z][^ %]*|(?=%)))");
  for (const absl::string_view piece :
       absl::StrSplit(absl::StrReplaceAll(text, {{"\\n", " "}}), ';')) {
    const std::string statement(piece);
    std::smatch match;
    if (!std::regex_search(statement, match, kOpcode)) continue;
    place.opcode = match[1];
    // The branch of a wait's loop is part of the wait, which runs as one instruction.
    if (place.opcode != "bra") all.insert(place);
  }
}

inline std::set<InlinePtx> inline_ptx_of_the_seam() {
  std::string includes;
  for (const auto& entry : std::filesystem::directory_iterator(TILEPIPE_SOURCE_DIR "/runtime/isa"))
    includes += "#include <tilepipe/runtime/isa/" + entry.path().filename().string() + ">\n";
  const std::string source = scratch_folder() / "seam.cc";
  REQUIRE_OK(write_file(source, includes));
  std::set<InlinePtx> all;
  for (const auto& [arch, mode] :
       {std::pair{"900", "-DTILEPIPE_PROBE"}, {"1000", "-DNDEBUG"}, {"1200", "-DNDEBUG"}}) {
    const Outcome expanded = run_program({TILEPIPE_CXX, "-E", "-std=c++20", "-D__CUDACC__",
                                          "-D__CUDA_ARCH__=" + std::string(arch), mode, "-I",
                                          TILEPIPE_INCLUDE_DIR, source});
    REQUIRE_MESSAGE(expanded.status == 0, expanded.err);
    InlinePtx place;
    for (const absl::string_view line : absl::StrSplit(expanded.out, '\n')) {
      if (absl::StartsWith(line, "# ")) {
        const std::vector<std::string> parts = absl::StrSplit(line.substr(2), '"');
        place = {below_root(parts.at(1)), std::stoi(parts[0]), 0, ""};
        continue;
      }
      for (const absl::string_view keyword : {"asm(", "asm volatile("}) {
        for (size_t at = line.find(keyword); at != line.npos && !place.file.empty();
             at = line.find(keyword, at + 1))
          add_opcodes(line.data() + at + keyword.size(), place, all);
      }
      ++place.line;
    }
  }
  return all;
}

}  // namespace tilepipe::testing
