// Counts a launch's instructions as its warps would issue them. Lanes run one after another here,
// so between two meetings of a warp an instruction counts as often as its busiest lane came to it.
#pragma once

#include <map>
#include <vector>

#include <tilepipe/runtime/sim/core/profiler.h>
#include <tilepipe/runtime/sim/ptx/program.h>

namespace tilepipe::sim::ptx {

class InstructionCounter {
  struct Visits {
    u32 meeting = 0;
    u32 count = 0;  // Since that meeting.

    u32& since(u32 latest) {
      if (meeting != latest) *this = {latest, 0};
      return count;
    }
  };
  struct Total {
    u64 count = 0;
    bool executed = false;
  };

 public:
  // The part of one thread.
  class Lane {
   public:
    void begin(InstructionCounter& counter, const Thread& thread);
    void count(size_t instruction, bool executed);
    void end();

   private:
    InstructionCounter* counter_ = nullptr;
    const Thread* thread_ = nullptr;
    std::vector<Visits> own_;
    Visits* busiest_ = nullptr;
    const char* role_ = nullptr;
    Total* totals_ = nullptr;  // Of that role.
  };

  explicit InstructionCounter(const Program& program) : program_(program) {}

  void add_to(Profiler& profiler) const;

 private:
  const Program& program_;
  std::map<const Warp*, std::vector<Visits>> busiest_;
  std::map<const char*, std::vector<Total>> totals_;  // By role.
};

}  // namespace tilepipe::sim::ptx
