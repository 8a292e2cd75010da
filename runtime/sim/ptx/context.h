// One thread that runs PTX: its registers, its private memory, and its way to the machine.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <tilepipe/runtime/sim/ptx/accumulators.h>
#include <tilepipe/runtime/sim/ptx/instruction_counter.h>
#include <tilepipe/runtime/sim/ptx/program.h>
#include <tilepipe/runtime/sim/seam.h>

namespace tilepipe::sim::ptx {

// Local memory and params are one private space of 32-bit addresses.
inline constexpr u32 kStackStart = 0x100;
inline constexpr u32 kMaxStackBytes = 512 * 1024;
inline constexpr u32 kParamsStart = 0x4000'0000;

// A generic address is a global one, or a 32-bit one above one of these, where no buffer can be.
inline constexpr u64 kSharedWindow = u64{0xfff1'0000} << 32;
inline constexpr u64 kPrivateWindow = u64{0xfff2'0000} << 32;

struct Address {
  Space space = Space::kGeneric;
  Slot base = kTrue;
  i64 offset = 0;
};

using Bases = std::array<u64, static_cast<size_t>(Base::kCount)>;

class Context {
 public:
  // Runs the entry to its end. `counter` may be null.
  void run(const Program& program, Seam& machine, std::span<const u8> params, const Bases& bases,
           InstructionCounter::Lane* counter);

  // A slot's upper bits mean nothing to a narrower type.
  template <class T> T get(Slot slot) const {
    if constexpr (std::is_same_v<T, float>) {
      return bit_cast<float>(static_cast<u32>(slots_[slot]));
    } else if constexpr (std::is_same_v<T, double>) {
      return bit_cast<double>(slots_[slot]);
    } else {
      return static_cast<T>(slots_[slot]);
    }
  }
  template <class T> void set(Slot slot, T value) {
    if constexpr (std::is_same_v<T, float>) {
      slots_[slot] = bit_cast<u32>(value);
    } else if constexpr (std::is_same_v<T, double>) {
      slots_[slot] = bit_cast<u64>(value);
    } else {
      slots_[slot] = static_cast<u64>(value);
    }
  }
  u64* slots() const { return slots_; }
  void gather(std::span<const Slot> from, u32* words) const;
  void scatter(const u32* words, std::span<const Slot> to);

  // For an instruction that reaches the machine, before it does.
  void enter(const Instruction& instruction);
  Seam& machine() const { return *machine_; }
  Site site() const { return site_; }
  int lane() const { return static_cast<int>(base(Base::kLane)); }
  [[noreturn]] void fail(ReportKind kind, const char* headline, const char* did = "does so here");

  bool is_foreign() const { return machine_->core().launch.foreign; }
  // Whether a collective with this mask is one that all 32 lanes must reach, as those of tilepipe's
  // kernels are. Any other is an `exchange`, which follows PTX.
  bool is_whole_warp(Slot members) const { return get<u32>(members) == kAllLanes && !is_foreign(); }
  const Exchange& exchange(Slot members, int operation, u64 value);
  // For each backward branch and each call.
  void count_loop() {
    if (--loops_left_ < 0) fail_to_end();
  }
  u64 base(Base which, size_t axis = 0) const { return bases_[static_cast<size_t>(which) + axis]; }

  // A generic address in the space that it falls in, and any other as it is.
  std::pair<Space, u64> resolve(const Address& address) const;
  u32 shared(const Address& address);
  u64 global(const Address& address);
  bool is_private(const Address& address) const;
  // In shared or in global memory.
  isa::detail::MemoryOperand atomic_operand(const Address& address, u32 bytes);
  const TensorMap* tensor_map(const Address& address);
  void load(const Address& from, u8* bytes, u32 count, bool non_coherent = false);
  void store(const Address& to, const u8* bytes, u32 count);
  void load_generic(u64 address, u8* bytes, u32 count);
  // A variable of this call, such as an argument.
  u8* frame_bytes(Extent extent) {
    return &stack_[base(Base::kFrame) - kStackStart + extent.offset];
  }
  // The constant string at a global address, if there is one.
  const char* text_at(u64 address, const char* otherwise = "") const;

  const Instruction* instruction_at(size_t index) const { return code_ + index; }
  // The extents are in the caller's frame.
  void call(const Routine& callee, std::span<const Extent> arguments,
            std::span<const Extent> results);
  void exit() { exited_ = true; }
  bool has_exited() const { return exited_; }

  Accumulators accumulators;
  bool carry = false;
  std::string printed;  // The text of a `vprintf` under way, which a fault must not leak.

 private:
  [[noreturn]] void fail_to_end();
  void execute(const Routine& routine, u32 frame);
  u32 push_frame(const Routine& routine);
  u8* private_bytes(u64 address, u32 count, bool writes);

  u64* slots_ = nullptr;
  const Instruction* code_ = nullptr;
  const Program* program_ = nullptr;
  Seam* machine_ = nullptr;
  Thread* thread_ = nullptr;
  InstructionCounter::Lane* counter_ = nullptr;
  std::span<const u8> params_;
  Bases bases_{};
  Site site_;
  bool exited_ = false;
  i64 loops_left_ = 0;
  TensorMap map_{};  // A copy of the last one that was in global memory.
  size_t depth_ = 0;
  size_t live_slots_ = 0;
  // Not on the fiber's stack, which is dropped after a fault.
  std::deque<std::vector<u64>> slots_by_depth_;
  std::vector<u8> stack_;
};

}  // namespace tilepipe::sim::ptx
