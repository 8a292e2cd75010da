// Counts what one launch does, for each role and source line.
#pragma once

#include <array>
#include <map>
#include <string_view>
#include <tuple>
#include <vector>

#include <tilepipe/runtime/diagnostics/profile.h>
#include <tilepipe/runtime/diagnostics/timeline.h>
#include <tilepipe/runtime/sim/core/call_chain.h>
#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

class Profiler {
 public:
  Profile::Counts& at(const char* role, Site site) {
    return lines_[{role, file_of(site), site.line}];
  }
  void add_mma(const Culprit& who, const isa::MmaOp& op, int m);
  void add_opcode(const char* role, const Profile::Opcode& opcode);

  // Lanes run one after another here, so the n-th access of each lane at a line, since the warp
  // last met, is taken to be one instruction.
  void add_access(const Thread& thread, const isa::detail::MemoryOperand& operand, Site site);
  // The warp has met, or has ended.
  void close(const Warp& warp);

  // The worst first.
  std::vector<Timeline::BankUse> bank_use() const;
  std::vector<Profile::Role> roles() const;

 private:
  using Place = std::tuple<std::string_view, std::string_view, int>;
  using Instruction = std::tuple<Profile::Counts*, const void*, AddressSpace>;
  struct LaneAccess {
    u64 address;
    u32 bytes;
  };
  using Lanes = std::array<std::vector<LaneAccess>, kWarpThreads>;

  static void count_shared(const Lanes& lanes, size_t turn, Profile::Counts& counts);
  static void count_global(const Lanes& lanes, size_t turn, Profile::Counts& counts);

  std::map<Place, Profile::Counts> lines_;
  std::map<std::string_view, std::map<std::tuple<std::string, std::string, int>, Profile::Opcode>>
      opcodes_;
  std::map<const Warp*, std::map<Instruction, Lanes>> open_;
};

}  // namespace tilepipe::sim
