// A kernel's PTX, decoded for the interpreter. Every operand is a slot in its function's registers,
// constants and special registers too, so an instruction is a handler and a few indices.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <tilepipe/runtime/sim/ptx/syntax.h>

namespace tilepipe::sim::ptx {

class Context;
struct Instruction;

using Slot = u32;
inline constexpr Slot kTrue = 0;
inline constexpr Slot kSink = 1;                      // For `_`.
inline constexpr size_t kMaxSlots = size_t{1} << 18;  // Of all the calls that a thread is in.

// Gives the next instruction, or null to return.
using Handler = const Instruction* (*)(Context& thread, const Instruction* instruction);

// What the interpreter's inner loop does not need of an instruction.
struct Details {
  const Statement* statement = nullptr;
  size_t index = 0;  // Among all of the program's instructions.
  Site site;         // For reports: the kernel's own line.
  Site chained;      // The same with its callers, for a foreign kernel.
  Site written_at;   // The innermost line, such as that of an `asm`.
  bool is_annotation = false;
  std::shared_ptr<const void> closure = nullptr;

  std::vector<Slot> reads = {};
  std::vector<Slot> writes = {};
  bool is_move = false;  // From one register to another.
  bool is_wgmma = false;
  Handler unwatched = nullptr;  // The handler behind `Accumulators::watch`.
};

struct Instruction {
  Handler run = nullptr;
  const void* closure = nullptr;
  const Details* details = nullptr;
  Slot guard = kTrue;
  bool guard_negated = false;
  std::array<Slot, 5> slots{};  // For arithmetic: the result, and then its operands.
};

// Values that differ between threads or calls, and stay the same in one.
enum class Base : u8 {
  kThread,  // These come as x, y and z.
  kThreads = 3,
  kBlock = 6,
  kBlocks = 9,
  kBlockInCluster = 12,
  kBlocksInCluster = 15,
  kCluster = 18,
  kClusters = 21,
  kLane = 24,
  kLaneMasks,  // Equal, less, less or equal, greater, and greater or equal.
  kSm = kLaneMasks + 5,
  kSms,
  kWarp,
  kClusterRank,
  kClusterSize,
  kDynamicSharedBytes,
  kWorkspaceHigh,  // Addresses.
  kWorkspaceLow,
  kStaticShared,
  kDynamicShared,
  kFrame,
  kCount
};

// Bytes of a thread's private memory, from the start of their frame or of the kernel's params.
struct Extent {
  u32 offset = 0;
  u32 bytes = 0;
};

struct Routine {
  struct Relative {
    Slot slot;
    Base base;
    u64 offset;
  };

  std::vector<Instruction> code;
  std::vector<u64> slots{1, 0};  // As a call begins.
  std::vector<Relative> relatives;
  u32 frame_bytes = 0;  // Local variables, and the params of this function and of its calls.
  std::vector<Extent> params;
  std::vector<Extent> results;
};

// Among a module's globals, the 8 bytes in which a cooperative grid counts its arrivals.
inline constexpr std::string_view kGridWorkspace = "%envreg";

// A module's global and constant variables.
struct Globals {
  std::map<std::string_view, u64> addresses;
  std::map<u64, std::string> initial;  // By address, for the names that annotations point to.
};

struct Program {
  std::shared_ptr<const Syntax> syntax;
  std::shared_ptr<const Globals> globals;
  const Function* entry = nullptr;
  std::deque<Routine> routines;  // The entry, and then all that it may call.
  std::deque<Details> details;
  std::set<std::string> chains;
  size_t chain_bytes = 0;
  u32 params_bytes = 0;
  u32 static_shared_bytes = 0;  // Up to where the dynamic part starts.
};

// An instruction that is not modelled is no error until a thread executes it.
absl::StatusOr<std::shared_ptr<const Program>> decode(std::shared_ptr<const Syntax> syntax,
                                                      std::shared_ptr<const Globals> globals,
                                                      const Function& entry);

}  // namespace tilepipe::sim::ptx
