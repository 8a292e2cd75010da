// Users' kernels for the tuner and for the atomics.
#pragma once

#include <tilepipe/ops/reduce/device/tile_slots.h>
#include <tilepipe/ops/scatter/device/atomics.h>
#include <tilepipe/pipeline/load/global_matrix.h>

namespace tilepipe::testing {

// D += A * B for square matrices. The length of a slice of K changes the bits.
struct AddProduct {
  struct Params {
    GlobalPtr<const float> a;
    GlobalPtr<const float> b;
    GlobalPtr<float> d;
    int size;
    int slice;
    float mistake = 0;
    GlobalPtr<u32> clock = {};  // Stands in for time, which the simulator lacks.
    u32 ticks = 0;
  };

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    float total = p.mistake;
    for (int first = 0; first < p.size; first += p.slice) {
      float part = 0;
      for (int k = first; k < min_of(first + p.slice, p.size); ++k)
        part += (p.a + (i / p.size * p.size + k)).load() * (p.b + (k * p.size + i % p.size)).load();
      total += part;
    }
    (p.d + i).store((p.d + i).load() + total);
    if (i == 0 && p.ticks != 0) isa::red<Combine::kAdd>(p.clock, p.ticks);
  }
};

// Tile t gives the t-th value to element 0.
struct PutParts {
  struct Params {
    GlobalPtr<const float> parts;
    TileSlots<float> slots;
  };
  struct Smem {};
  static constexpr BlockShape kShape{.threads = 32};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    const int tile = isa::block_index();
    if (isa::thread_index() == 0) p.slots.put(0, tile, (p.parts + tile).load());
  }
};

// Thread i gives `each` values, and subtracts those at odd places if `alternate`.
template <class T, Combine Op> struct Accumulate {
  struct Params {
    GlobalPtr<const i32> index;
    GlobalPtr<const T> values;
    int each = 1;
    bool alternate = false;
    Accumulator<T, Op> target = {};
  };

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    for (i64 at = i * p.each; at < (i + 1) * p.each; ++at) {
      const i32 index = (p.index + at).load();
      const T value = (p.values + at).load();
      if constexpr (Op == Combine::kAdd) {
        p.alternate&& at % 2 == 1 ? p.target.sub(i, index, value) : p.target.add(i, index, value);
      } else if constexpr (Op == Combine::kMin) {
        p.target.min(i, index, value);
      } else {
        p.target.max(i, index, value);
      }
    }
  }
};

// Adds 2 to element 1, and stores 7 in a column of the same memory.
struct AddAndStore {
  struct Params {
    bool stores_first = false;
    int col = 0;
    Accumulator<float> sums = {};
    GlobalMatrix<float> matrix = {};
  };

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    if (p.stores_first) p.matrix(0, p.col).store(7);
    p.sums.add(i, 1, 2);
    if (!p.stores_first) p.matrix(0, p.col).store(7);
  }
};

// Thread i reserves `each` amounts, and uses every other kind of array once.
struct Reserve {
  struct Params {
    GlobalPtr<const i32> index;
    GlobalPtr<const i32> amounts;
    int each = 1;
    bool uses_slot = false;  // Breaks the rule that amounts do not depend on slots.
    i64 thread_offset = 0;
    Counter counter = {};
    OutputView<i32> slots = {};
    Accumulator<float, Combine::kAdd, 2> pairs = {};
    Accumulator<u64> visits = {};
    Accumulator<u32, Combine::kXor> parity = {};
  };

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    i32 slot = 0;
    for (i64 at = i * p.each; at < (i + 1) * p.each; ++at) {
      const i32 amount = (p.amounts + at).load() + (p.uses_slot ? slot : 0);
      slot = p.counter.add(i + p.thread_offset, (p.index + at).load(), amount);
      p.slots.store(at, p.slots.load(at) + slot);
    }
    p.pairs.add(i, 1, Vector<float, 2>{{1, 2}});
    p.visits.add(i, 0, 1);
    p.parity.bit_xor(i, 0, 1U << i % 32);
  }
};

// Each thread of one block uses the atomics that nothing else here does.
struct RawAtomics {
  struct Params {
    GlobalPtr<i64> words;
    GlobalPtr<float> tiny;
  };

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    isa::red<Combine::kMin>(p.words, 5 - i);
    isa::red<Combine::kOr>(p.words + 1, i64{1} << (i + 30));
    isa::red<Combine::kAnd>(p.words + 2, ~(i64{1} << i));
    if (isa::atom_cas(p.words + 3, 0, i + 1) == 0) isa::red<Combine::kAdd>(p.words + 4, 1);
    isa::red<Combine::kAdd>(p.words + 5, isa::atom_exch(p.words + 6, 7));
    isa::red<Combine::kAdd>(p.tiny, 1e-40F);
  }
};

}  // namespace tilepipe::testing
