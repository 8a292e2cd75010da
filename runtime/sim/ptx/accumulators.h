// The registers of one thread that wgmma owns.
//
// The machine sums into a buffer at some later step, while PTX names single registers, and moves
// them even in flight, as at the end of a loop. So until its wait, each register holds a tag that
// names its place in a buffer. A move copies the tag, and any other use of one is the hazard.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <vector>

#include <tilepipe/runtime/isa/simulator.h>
#include <tilepipe/runtime/sim/ptx/program.h>

namespace tilepipe::sim::ptx {

class Accumulators {
 public:
  static constexpr size_t kMaxRegisters = 128;

  // Puts a check before each instruction of the routine that could meet an accumulator.
  static void watch(Routine& routine, std::span<Details* const> details);

  void reset();
  void fence() { ++fences_; }
  // Hands the registers `d` to a wgmma. They must be those of the current function.
  void issue(Context& thread, std::span<const Slot> d, isa::detail::MmaOperands& operands);
  // After a wait: gives the registers of the sums that have ended their values.
  void retire();
  // The current function returns.
  void leave(Context& thread);

 private:
  struct Sum {
    std::array<u32, kMaxRegisters> values{};
    isa::detail::RegisterState state;
    u64* slots = nullptr;  // Of the function that issued it; null while the buffer is free.
    size_t count = 0;
    std::vector<Slot> holders;  // Every register that has had one of its tags.
  };

  static const Instruction* run_watched(Context& thread, const Instruction* instruction);
  bool is_tag(const u64* slots, u64 value) const;
  void move(u64* slots, Slot to, Slot from);
  void touch(Context& thread, const Instruction& instruction, Slot slot);
  void refuse_tag(Context& thread, u64 value);
  Sum& begin_sum(Context& thread, std::span<const Slot> d);
  u32& touched_at(Slot slot);

  std::deque<Sum> sums_;
  u32 fences_ = 0;
  std::vector<u32> touched_at_;  // For each slot, the count of fences at its last use.
};

}  // namespace tilepipe::sim::ptx
