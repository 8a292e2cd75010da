// What the host tells a kernel about one array of device/atomics.h, and what the kernel reports
// back.
#pragma once

#include <tilepipe/runtime/isa/atomic.h>

namespace tilepipe::detail {

// An array's faults. They stay until the host reads them, through any number of graph replays.
struct FaultLog {
  enum Word : u8 {
    kRecordsNeeded,
    kRecordsAllowed,
    kNeededPerThread,
    kStrays,  // Indices outside the array.
    kStrayIndex,
    kStrayThread,  // Inverted, so that a maximum from zero finds the first.
    kBadThreads,
    kDiverged,
    kWords,
  };

  GlobalPtr<u64> words;

  TILEPIPE_DEVICE void raise(Word word, u64 value) const {
    isa::red<Combine::kMax>(words + word, value);
  }
  TILEPIPE_DEVICE void stray(i64 thread, i64 index) const {
    isa::red<Combine::kAdd>(words + kStrays, 1);
    raise(kStrayIndex, static_cast<u64>(index));
    raise(kStrayThread, ~static_cast<u64>(thread));
  }
};

// Words that are zero when a launch starts.
enum LaunchFlag : u8 {
  kFailed,          // Nothing that was recorded is applied.
  kCountingFailed,  // The second pass has no slots to give out, and stays mute.
  kLaunchFlags,
};

enum class AtomicPass : u8 {
  kDirect,     // Hardware atomics.
  kRecording,  // The only pass of a kernel without counters.
  kCounting,   // Counters record, and all else is mute.
  kReplaying,  // Counters answer, and accumulators record.
};

// One call of a counter.
struct Reservation {
  u32 index;  // All ones where the call was not made.
  i32 amount;
};

struct ArrayFacts {
  enum class Kind : u8 { kAccumulator, kCounter, kOutput };

  Kind kind;
  DType dtype;
  Combine op = Combine::kAdd;
  int records = 0;  // For each thread.
};

// A record's key is its destination above its thread. Its payload is a value of up to 32 bits, or
// else where to find the value.
struct AtomicHandle {
  u64 address = 0;
  i64 size = 0;
  i64 threads = 0;
  AtomicPass pass = AtomicPass::kDirect;
  FaultLog faults = {};
  GlobalPtr<u64> flags = {};

  u64 keys = 0;
  GlobalPtr<u32> payloads = {};
  u32 capacity = 0;  // An accumulator's for all threads, and a counter's for each.
  // An accumulator's:
  int thread_bits = 0;
  GlobalPtr<u64> cursor = {};
  u64 values = 0;
  // A counter's, by thread and then by call:
  GlobalPtr<u32> calls = {};
  GlobalPtr<Reservation> reservations = {};
  GlobalPtr<i32> answers = {};

  TILEPIPE_DEVICE bool muted() const {
    return pass == AtomicPass::kCounting ||
           (pass == AtomicPass::kReplaying && (flags + kCountingFailed).load() != 0);
  }

  TILEPIPE_DEVICE void fail() const {
    isa::red<Combine::kMax>(flags + kFailed, 1);
    if (pass == AtomicPass::kCounting) isa::red<Combine::kMax>(flags + kCountingFailed, 1);
  }

  // The first pass has no real slots to make indices from, so only the second reports.
  TILEPIPE_DEVICE bool holds(i64 index, i64 thread, Site site) const {
    if (index >= 0 && index < size) return true;
    isa::require(faults.words.address != 0, "this array was not given to launch_with_atomics",
                 site);
    if (pass != AtomicPass::kCounting) faults.stray(thread, index);
    return false;
  }

  TILEPIPE_DEVICE bool admits(i64 thread, i64 index, Site site) const {
    if (!holds(index, thread, site)) return false;
    if (thread >= 0 && thread < threads) return true;
    faults.raise(FaultLog::kBadThreads, 1);
    if (pass != AtomicPass::kDirect) fail();
    return false;
  }

  TILEPIPE_DEVICE void overflow(u64 needed, u64 per_thread) const {
    faults.raise(FaultLog::kRecordsNeeded, needed);
    faults.raise(FaultLog::kRecordsAllowed, capacity);
    faults.raise(FaultLog::kNeededPerThread, per_thread);
    fail();
  }
};

template <class T> constexpr u32 to_payload(T value) {
  return static_cast<u32>(bit_cast<isa::detail::BitsOf<T>>(value));
}
template <class T> constexpr T from_payload(u32 payload) {
  return bit_cast<T>(static_cast<isa::detail::BitsOf<T>>(payload));
}

}  // namespace tilepipe::detail
