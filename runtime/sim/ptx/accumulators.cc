#include <algorithm>
#include <utility>

#include <tilepipe/runtime/sim/ptx/accumulators.h>
#include <tilepipe/runtime/sim/ptx/context.h>

namespace tilepipe::sim::ptx {
namespace {

// A tag is a mark, its buffer, and its index there. The upper half of a 32-bit value's slot is all
// zeros or all ones, so no value looks like one.
constexpr u64 kMark = u64{0x7a} << 32;

u64 tag_of(size_t buffer, size_t index) {
  return kMark + buffer * Accumulators::kMaxRegisters + index;
}
size_t buffer_of(u64 tag) { return (tag - kMark) / Accumulators::kMaxRegisters; }
size_t index_of(u64 tag) { return tag % Accumulators::kMaxRegisters; }

}  // namespace

// Text that gives a wgmma a register of 64 bits can forge the mark.
bool Accumulators::is_tag(const u64* slots, u64 value) const {
  return value >> 32 == kMark >> 32 && buffer_of(value) < sums_.size() &&
         sums_[buffer_of(value)].slots == slots;
}

void Accumulators::watch(Routine& routine, std::span<Details* const> details) {
  std::vector<bool> watched(routine.slots.size());
  for (const Details* each : details) {
    if (!each->is_wgmma) continue;
    for (const Slot slot : each->writes) watched[slot] = true;
  }
  for (bool grew = true; std::exchange(grew, false);) {
    for (const Details* each : details) {
      if (each->is_move && watched[each->reads[0]] != watched[each->writes[0]])
        grew = watched[each->reads[0]] = watched[each->writes[0]] = true;
    }
  }
  const auto is_unwatched = [&](Slot slot) { return !watched[slot]; };
  for (size_t i = 0; i < details.size(); ++i) {
    Details& each = *details[i];
    if (each.is_wgmma) each.writes.clear();
    std::erase_if(each.reads, is_unwatched);
    std::erase_if(each.writes, is_unwatched);
    if (!each.reads.empty() || !each.writes.empty())
      each.unwatched = std::exchange(routine.code[i].run, run_watched);
  }
}

const Instruction* Accumulators::run_watched(Context& thread, const Instruction* instruction) {
  Accumulators& self = thread.accumulators;
  const Details& details = *instruction->details;
  if (details.is_move) {
    self.move(thread.slots(), details.writes[0], details.reads[0]);
    return instruction + 1;
  }
  for (const Slot slot : details.reads) self.touch(thread, *instruction, slot);
  for (const Slot slot : details.writes) self.touch(thread, *instruction, slot);
  return details.unwatched(thread, instruction);
}

u32& Accumulators::touched_at(Slot slot) {
  if (slot >= touched_at_.size()) touched_at_.resize(slot + 1);
  return touched_at_[slot];
}

void Accumulators::move(u64* slots, Slot to, Slot from) {
  const u64 value = slots[from];
  const u64 before = std::exchange(slots[to], value);
  const u32 touched = touched_at(from);
  touched_at(to) = touched;
  if (is_tag(slots, value) && (!is_tag(slots, before) || buffer_of(before) != buffer_of(value)))
    sums_[buffer_of(value)].holders.push_back(to);
}

void Accumulators::touch(Context& thread, const Instruction& instruction, Slot slot) {
  touched_at(slot) = fences_;
  if (!is_tag(thread.slots(), thread.slots()[slot])) return;
  thread.enter(instruction);
  refuse_tag(thread, thread.slots()[slot]);
}

void Accumulators::refuse_tag(Context& thread, u64 value) {
  if (is_tag(thread.slots(), value))
    thread.machine().touched_in_flight(sums_[buffer_of(value)].state, false, thread.site());
}

void Accumulators::reset() {
  for (Sum& sum : sums_) sum.slots = nullptr;
  fences_ = 0;
  touched_at_.clear();
}

Accumulators::Sum& Accumulators::begin_sum(Context& thread, std::span<const Slot> d) {
  const auto buffer =
      static_cast<size_t>(std::ranges::find(sums_, nullptr, &Sum::slots) - sums_.begin());
  if (buffer == sums_.size()) sums_.emplace_back();
  Sum& sum = sums_[buffer];
  sum.slots = thread.slots();
  sum.count = d.size();
  sum.holders.assign(d.begin(), d.end());
  sum.state = {.fenced = true, .defined = true, .owner = thread.site()};
  for (size_t i = 0; i < d.size(); ++i) {
    refuse_tag(thread, sum.slots[d[i]]);
    sum.state.fenced &= touched_at(d[i]) < fences_;
    sum.values[i] = static_cast<u32>(std::exchange(sum.slots[d[i]], tag_of(buffer, i)));
  }
  return sum;
}

void Accumulators::issue(Context& thread, std::span<const Slot> d,
                         isa::detail::MmaOperands& operands) {
  const u64* const slots = thread.slots();
  const u64 first = slots[d[0]];
  bool goes_on =
      is_tag(slots, first) && index_of(first) == 0 && sums_[buffer_of(first)].count == d.size();
  for (size_t i = 1; goes_on && i < d.size(); ++i) goes_on = slots[d[i]] == first + i;
  Sum& sum = goes_on ? sums_[buffer_of(first)] : begin_sum(thread, d);
  operands.d = sum.values.data();
  operands.d_state = &sum.state;
}

void Accumulators::retire() {
  for (size_t buffer = 0; buffer < sums_.size(); ++buffer) {
    Sum& sum = sums_[buffer];
    if (sum.slots == nullptr || sum.state.in_flight > 0) continue;
    for (const Slot holder : sum.holders) {
      u64& value = sum.slots[holder];
      if (is_tag(sum.slots, value) && buffer_of(value) == buffer)
        value = sum.values[index_of(value)];
    }
    sum.slots = nullptr;
  }
}

void Accumulators::leave(Context& thread) {
  for (const Sum& sum : sums_) {
    if (sum.slots == thread.slots())
      thread.machine().touched_in_flight(sum.state, true, sum.state.owner);
  }
}

}  // namespace tilepipe::sim::ptx
