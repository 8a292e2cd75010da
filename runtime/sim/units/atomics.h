// Atomics, the other strong loads and stores, and fences: what orders threads through memory.
#pragma once

#include <tilepipe/runtime/sim/units/memory.h>

namespace tilepipe::sim {

struct Ordering {
  bool acquires = false;
  bool releases = false;
  Scope scope = Scope::kDevice;
};

class AtomicUnit {
 public:
  enum class Use : u8 { kLoad, kStore, kUpdate };

  AtomicUnit(Core& core, AccessChecks& accesses, MemoryUnit& memory)
      : core_(core), accesses_(accesses), memory_(memory) {}

  u32 atomic(AtomicOp op, u64 address, u32 value, Site site);
  u64 atomic_update(const MemoryOperand& word, isa::detail::AtomicUpdate update, u64 operand,
                    Site site);
  // `action` gets the bytes, at most 16, and may change them unless it is a load.
  void access(const MemoryOperand& word, Use use, Ordering ordering,
              absl::FunctionRef<void(u8*)> action, Site site);
  void fence(Ordering ordering);

 private:
  // One block, one cluster, or the device.
  using Audience = std::pair<Scope, int>;
  using Word = std::pair<u64, int>;  // An address, and for shared memory its cluster.
  struct NarrowAccess {
    Audience audience;
    Moment moment;
    Culprit who;
  };

  static Audience audience_of(const Thread& thread, Scope scope);
  void acquire(Thread& thread, const Word& word, Ordering ordering);
  void release(Thread& thread, const Word& word, Ordering ordering);
  SharedClock publish(Thread& thread);
  void check_scope(const Thread& thread, u64 address, Site site);

  Core& core_;
  AccessChecks& accesses_;
  MemoryUnit& memory_;
  absl::flat_hash_map<Word, std::map<Audience, Clock>> released_;  // What an acquire learns.
  absl::flat_hash_map<u64, NarrowAccess> narrow_;  // The last write for less than the device.
};

}  // namespace tilepipe::sim
