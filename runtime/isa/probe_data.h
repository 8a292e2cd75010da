// The records that a kernel built for debugging or tracing leaves on a GPU, as both sides see them.
#pragma once

#include <tilepipe/layout/base.h>

namespace tilepipe::isa::detail {

template <int Capacity> struct ProbeText {
  char chars[Capacity];

  // Keeps the end of a long text, which for a path is the telling part.
  constexpr void assign(const char* text) {
    int length = 0;
    while (text[length] != '\0') ++length;
    const int skipped = max_of(length + 1 - Capacity, 0);
    for (int i = skipped; i <= length; ++i) chars[i - skipped] = text[i];
  }
};

// In host memory that the GPU can write, so that it outlives the trap that ends a hang.
struct ProbeBoard {
  static constexpr int kWarps = 32;
  static constexpr int kBarriers = 128;
  static constexpr int kBlocks = 256;  // Later blocks share these slots.

  struct Barrier {
    u32 address;  // 0 marks a free slot.
    int stage;
    ProbeText<32> owner;
    ProbeText<32> purpose;
    ProbeText<32> supplier;
  };
  struct Stuck {
    int line;  // 0 marks a warp that is not stuck.
    int block;
    u32 barrier;
    u32 parity;
    ProbeText<80> file;
  };

  ProbeText<32> roles[kWarps];
  Barrier barriers[kBarriers];
  Stuck stuck[kBlocks][kWarps];
};

// In device memory: what the first warps did, and when, by their SM's clock.
struct ProbeTrace {
  static constexpr int kBlocks = 4;
  static constexpr int kEvents = 8192;  // For each warp; later ones are counted and dropped.

  enum class Kind : u8 { kBarrierWait, kMmaWait, kStoreWait, kLoad, kStore, kMma };
  struct Event {
    u64 begin;
    u64 end;
    Kind kind;
    u32 barrier;
  };
  struct Warp {
    u32 count;
    Event events[kEvents];
  };

  Warp warps[kBlocks][ProbeBoard::kWarps];
};

// The value of the kernel's `tilepipe_probe` variable, which the host sets before a launch.
struct Probe {
  ProbeBoard* board;
  ProbeTrace* trace;  // Null when no trace is wanted.
  u64 wait_limit_ns;
};

}  // namespace tilepipe::isa::detail
