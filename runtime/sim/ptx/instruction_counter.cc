#include <bit>

#include <tilepipe/runtime/sim/ptx/instruction_counter.h>

namespace tilepipe::sim::ptx {

void InstructionCounter::Lane::begin(InstructionCounter& counter, const Thread& thread) {
  counter_ = &counter;
  thread_ = &thread;
  role_ = nullptr;
  own_.assign(counter.program_.details.size(), {});
  busiest_ = counter.busiest_.try_emplace(thread.warp, own_.size()).first->second.data();
}

void InstructionCounter::Lane::count(size_t instruction, bool executed) {
  if (role_ != thread_->role) {
    role_ = thread_->role;
    totals_ = counter_->totals_.try_emplace(role_, own_.size()).first->second.data();
  }
  const u32 meeting = thread_->warp->meetings;
  u32& most = busiest_[instruction].since(meeting);
  if (++own_[instruction].since(meeting) > most) {
    ++most;
    ++totals_[instruction].count;
  }
  totals_[instruction].executed |= executed;
}

void InstructionCounter::Lane::end() {
  if (std::has_single_bit(thread_->warp->live)) counter_->busiest_.erase(thread_->warp);
}

void InstructionCounter::add_to(Profiler& profiler) const {
  for (const auto& [role, totals] : totals_) {
    for (const Details& details : program_.details) {
      const auto [count, executed] = totals[details.index];
      if (count == 0 || details.statement == nullptr) continue;
      const u64 counted = details.is_annotation ? 0 : count;
      profiler.at(role, details.site).warp_instructions += counted;
      profiler.add_opcode(role, {std::string(details.statement->opcode), details.written_at.file,
                                 details.written_at.line, counted, executed});
    }
  }
}

}  // namespace tilepipe::sim::ptx
