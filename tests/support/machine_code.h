// What NVRTC makes of a kernel. None of it needs a GPU.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <tilepipe/runtime/module/precompile.h>

#include "tests/support/hazards.h"
#include "tests/support/program.h"

namespace tilepipe::testing {

inline Cubin compiled(const std::string& arch, const KernelSpec& kernel) {
  return must(kernel.module.find_or_compile_for_gpu(kernel.type, {.arch = arch}, kernel.overrides));
}

// ptxas reports on each function that it did not inline, and any of them may spill. It tells of
// what it had to work around only as information, numbered C75xx.
inline void check_clean(const Cubin& cubin) {
  constexpr const char* kNoStack = " 0 bytes stack frame";
  INFO(cubin.log);
  CHECK(absl::StrContains(cubin.log, kNoStack));
  const std::string rest = absl::StrReplaceAll(cubin.log, {{kNoStack, ""}, {" 0 bytes spill", ""}});
  for (const std::string fault : {"bytes stack frame", "bytes spill", "(C75", "warning"})
    CHECK_FALSE_MESSAGE(absl::StrContains(rest, fault), fault);
}

inline void check_clean(const std::string& arch, const KernelSpec& kernel) {
  INFO(kernel.type);
  const Cubin cubin = compiled(arch, kernel);
  CHECK(absl::StrContains(cubin.log, "for '" + arch + "'"));
  check_clean(cubin);
}

inline std::string ptx_of(const std::string& arch, KernelSpec kernel) {
  kernel.overrides.cuda_output = CudaOutput::kPtx;
  return compiled(arch, kernel).bytes;
}

#ifdef TILEPIPE_NVDISASM  // In a program that has the suite "disassembly".
inline std::string listing_of(const Cubin& cubin) {
  const std::string path = scratch_folder() / "listed.cubin";
  REQUIRE_OK(write_file(path, cubin.bytes));
  return run_program({TILEPIPE_NVDISASM, "--print-code", "--print-instruction-encoding", path}).out;
}

// Every listing that a test reads must also be free of hazards.
inline std::string checked_listing(const Cubin& cubin) {
  std::string listing = listing_of(cubin);
  CHECK_EQ(hazards_in(listing), "");
  return listing;
}

inline std::string listing_of(const std::string& arch, const KernelSpec& kernel) {
  INFO(kernel.type);
  return checked_listing(compiled(arch, kernel));
}

using Lines = std::vector<std::string>;

// The instructions of the shortest loop that both multiplies and releases a stage.
inline Lines main_loop_in(const std::string& listing) {
  const Lines lines = absl::StrSplit(listing, '\n');
  Lines shortest;
  for (auto last = lines.begin(); last != lines.end(); ++last) {
    const size_t target = last->find("`(");
    if (!absl::StrContains(*last, "BRA") || target == std::string::npos) continue;
    const std::string label = last->substr(target + 2, last->find(')', target) - target - 2);
    Lines loop(std::find(lines.begin(), last, label + ":"), last + 1);
    std::erase_if(loop, [](const std::string& line) { return !absl::StrContains(line, ';'); });
    const auto has = [&](const char* text) {
      return std::ranges::any_of(loop, [&](auto& line) { return absl::StrContains(line, text); });
    };
    if (has("GMMA.") && has("SYNCS.ARRIVE") && !has("EXIT") &&
        (shortest.empty() || loop.size() < shortest.size()))
      shortest = loop;
  }
  return shortest;
}

// A letter for each instruction that matters: Barrier wait, Fence, Mma, Wait, Arrive, Load, or that
// of the first of `more` whose text it holds.
inline std::string letters_of(const Lines& loop, std::vector<std::pair<const char*, char>> more) {
  more.insert(more.begin(), {{"SYNCS.PHASECHK", 'B'},
                             {"WARPGROUP.ARRIVE", 'F'},
                             {"GMMA.", 'M'},
                             {"WARPGROUP.DEPBAR", 'W'},
                             {"SYNCS.ARRIVE", 'A'},
                             {" LDS", 'L'}});
  std::string text;
  for (const std::string& line : loop) {
    const auto known = std::ranges::find_if(
        more, [&](const auto& each) { return absl::StrContains(line, each.first); });
    if (known != more.end()) text += known->second;
  }
  return text;
}
#endif

}  // namespace tilepipe::testing
