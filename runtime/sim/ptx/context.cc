#include <algorithm>
#include <cstring>
#include <limits>

#include <tilepipe/runtime/sim/core/state.h>
#include <tilepipe/runtime/sim/ptx/context.h>

namespace tilepipe::sim::ptx {
namespace {

constexpr size_t kMaxCallDepth = 256;
constexpr u32 kFrameAlignment = 256;
constexpr u32 kWidestAccess = 16;
constexpr u8 kUnwritten = 0xff;

bool is_private_space(Space space) { return space == Space::kLocal || space == Space::kParam; }
bool is_shared(Space space) { return space == Space::kShared || space == Space::kCluster; }

}  // namespace

void Context::run(const Program& program, Seam& machine, std::span<const u8> params,
                  const Bases& bases, InstructionCounter::Lane* counter) {
  program_ = &program;
  machine_ = &machine;
  thread_ = &machine.thread();
  counter_ = counter;
  params_ = params;
  bases_ = bases;
  exited_ = carry = false;
  loops_left_ = is_foreign() ? machine.core().options.loop_limit : std::numeric_limits<i64>::max();
  stack_.clear();
  accumulators.reset();
  const Routine& entry = program.routines.front();
  site_ = entry.code.front().details->site;
  execute(entry, push_frame(entry));
}

u32 Context::push_frame(const Routine& routine) {
  const u32 frame = round_up(static_cast<u32>(stack_.size()), kFrameAlignment);
  if (frame + routine.frame_bytes > kMaxStackBytes || depth_ == kMaxCallDepth)
    fail(ReportKind::kBudget, "a thread's stack exceeds 512 KiB, or 256 calls");
  stack_.resize(frame + routine.frame_bytes, kUnwritten);
  return frame;
}

void Context::execute(const Routine& routine, u32 frame) {
  live_slots_ += routine.slots.size();
  if (live_slots_ > kMaxSlots)
    fail(ReportKind::kBudget, "a thread's calls use more than 2^18 registers and constants");
  if (slots_by_depth_.size() == depth_) slots_by_depth_.emplace_back();
  std::vector<u64>& own = slots_by_depth_[depth_++];
  own = routine.slots;
  u64* const slots = own.data();
  bases_[static_cast<size_t>(Base::kFrame)] = kStackStart + frame;
  for (const auto& [slot, which, offset] : routine.relatives) slots[slot] = base(which) + offset;
  slots_ = slots;
  code_ = routine.code.data();

  const auto is_on = [slots](const Instruction* at) {
    return (slots[at->guard] != 0) != at->guard_negated;
  };
  if (counter_ == nullptr) {
    for (const Instruction* at = code_; at != nullptr;)
      at = is_on(at) ? at->run(*this, at) : at + 1;
  } else {
    for (const Instruction* at = code_; at != nullptr;) {
      counter_->count(at->details->index, is_on(at));
      at = is_on(at) ? at->run(*this, at) : at + 1;
    }
  }
  accumulators.leave(*this);
  --depth_;
  live_slots_ -= routine.slots.size();
}

void Context::call(const Routine& callee, std::span<const Extent> arguments,
                   std::span<const Extent> results) {
  count_loop();
  u64* const slots = slots_;
  const Instruction* const code = code_;
  const u64 own_frame = base(Base::kFrame);
  const size_t own_end = stack_.size();
  const u32 frame = push_frame(callee);
  const auto own = [&](Extent extent) {
    return stack_.data() + own_frame - kStackStart + extent.offset;
  };
  const auto theirs = [&](Extent extent) { return stack_.data() + frame + extent.offset; };

  for (size_t i = 0; i < arguments.size(); ++i)
    std::copy_n(own(arguments[i]), arguments[i].bytes, theirs(callee.params[i]));
  execute(callee, frame);
  for (size_t i = 0; i < results.size(); ++i)
    std::copy_n(theirs(callee.results[i]), results[i].bytes, own(results[i]));

  stack_.resize(own_end);
  bases_[static_cast<size_t>(Base::kFrame)] = own_frame;
  slots_ = slots;
  code_ = code;
}

void Context::gather(std::span<const Slot> from, u32* words) const {
  for (const Slot slot : from) *words++ = get<u32>(slot);
}

void Context::scatter(const u32* words, std::span<const Slot> to) {
  for (const Slot slot : to) set(slot, *words++);
}

void Context::enter(const Instruction& instruction) {
  site_ = is_foreign() ? instruction.details->chained : instruction.details->site;
  thread_->instruction = &instruction;
}

void Context::fail(ReportKind kind, const char* headline, const char* did) {
  machine_->fail(kind, headline, did, site_);
}

void Context::fail_to_end() {
  fail(ReportKind::kEndlessSpin, "a thread has looped more often than the device's loop_limit",
       "goes round again");
}

const Exchange& Context::exchange(Slot members, int operation, u64 value) {
  return machine_->with_units([&](Hardware& units) -> const Exchange& {
    return units.collectives.exchange(get<u32>(members), operation, value, site_);
  });
}

bool Context::is_private(const Address& address) const {
  return is_private_space(resolve(address).first);
}

std::pair<Space, u64> Context::resolve(const Address& address) const {
  const u64 value = get<u64>(address.base) + address.offset;
  const u64 low = static_cast<u32>(value);
  if (address.space == Space::kGeneric) {
    if (value - low == kSharedWindow) return {Space::kCluster, low};
    if (value - low == kPrivateWindow) return {Space::kLocal, low};
    return {Space::kGlobal, value};
  }
  return {address.space, is_shared(address.space) || is_private_space(address.space) ? low : value};
}

u32 Context::shared(const Address& address) {
  const auto [space, value] = resolve(address);
  if (!is_shared(space))
    fail(ReportKind::kOutOfBounds, "a generic address is not of shared memory");
  const u64 rank = value >> kRankShift;
  if (space == Space::kShared && rank != base(Base::kClusterRank) &&
      rank < base(Base::kClusterSize))
    fail(ReportKind::kMisuse, "another block's shared memory needs the space shared::cluster");
  return static_cast<u32>(value);
}

u64 Context::global(const Address& address) {
  const auto [space, value] = resolve(address);
  if (space != Space::kGlobal)
    fail(ReportKind::kUnsupported, "this access is modelled only in global memory");
  return value;
}

isa::detail::MemoryOperand Context::atomic_operand(const Address& address, u32 bytes) {
  if (is_shared(resolve(address).first)) return {AddressSpace::kShared, shared(address), bytes};
  return {AddressSpace::kGlobal, global(address), bytes};
}

const TensorMap* Context::tensor_map(const Address& address) {
  // The machine refuses a map that is not in the params, and never reads it.
  static constexpr TensorMap kElsewhere{};
  const auto [space, value] = resolve(address);
  if (space == Space::kGlobal && is_foreign()) {
    machine_->with_units([&, at = value](Hardware& units) {
      units.memory.locate_global(*thread_, at, sizeof map_, alignof(TensorMap), site_);
    });
    std::memcpy(&map_, host_pointer(value), sizeof map_);
    return &map_;
  }
  if (!is_private_space(space) || value < kParamsStart) return &kElsewhere;
  if (value % alignof(TensorMap) != 0)
    fail(ReportKind::kMisaligned, "a tensor map must be aligned to 64 bytes");
  private_bytes(value + sizeof(TensorMap) - 1, 1, false);
  return reinterpret_cast<const TensorMap*>(private_bytes(value, 1, false));
}

u8* Context::private_bytes(u64 address, u32 count, bool writes) {
  if (address % count != 0)
    fail(ReportKind::kMisaligned,
         "an access to local memory or a param must be aligned to its size");
  if (address >= kStackStart && address - kStackStart + count <= stack_.size())
    return &stack_[address - kStackStart];
  if (address < kParamsStart || address - kParamsStart + count > params_.size())
    fail(ReportKind::kOutOfBounds, "an access is outside the thread's local memory and params");
  if (writes) fail(ReportKind::kMisuse, "a kernel's params are read-only");
  return const_cast<u8*>(&params_[address - kParamsStart]);
}

void Context::load(const Address& from, u8* bytes, u32 count, bool non_coherent) {
  const auto [space, address] = resolve(from);
  if (is_private_space(space)) {
    std::memcpy(bytes, private_bytes(address, count, false), count);
  } else if (count > kWidestAccess) {
    if (address % count != 0)
      fail(ReportKind::kMisaligned, "an access must be aligned to its size");
    for (u32 at = 0; at < count; at += kWidestAccess)
      load({from.space, from.base, from.offset + at}, bytes + at, kWidestAccess, non_coherent);
  } else if (is_shared(space)) {
    machine_->load({AddressSpace::kShared, shared(from), count}, bytes, site_);
  } else {
    machine_->load({.address = address, .bytes = count, .non_coherent = non_coherent}, bytes,
                   site_);
  }
}

void Context::store(const Address& to, const u8* bytes, u32 count) {
  const auto [space, address] = resolve(to);
  if (is_private_space(space)) {
    std::memcpy(private_bytes(address, count, true), bytes, count);
  } else if (count > kWidestAccess) {
    if (address % count != 0)
      fail(ReportKind::kMisaligned, "an access must be aligned to its size");
    for (u32 at = 0; at < count; at += kWidestAccess)
      store({to.space, to.base, to.offset + at}, bytes + at, kWidestAccess);
  } else if (is_shared(space)) {
    machine_->store({AddressSpace::kShared, shared(to), count}, bytes, site_);
  } else {
    machine_->store({AddressSpace::kGlobal, address, count}, bytes, site_);
  }
}

void Context::load_generic(u64 address, u8* bytes, u32 count) {
  // That slot holds 1.
  load({Space::kGeneric, kTrue, static_cast<i64>(address - 1)}, bytes, count);
}

const char* Context::text_at(u64 address, const char* otherwise) const {
  const std::map<u64, std::string>& initial = program_->globals->initial;
  const auto after = initial.upper_bound(address);
  if (after == initial.begin()) return otherwise;
  const auto& [start, text] = *std::prev(after);
  return address - start < text.size() ? text.c_str() + (address - start) : otherwise;
}

}  // namespace tilepipe::sim::ptx
