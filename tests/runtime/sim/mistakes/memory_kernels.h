// Kernels with atomics in shared memory and with non-coherent loads, for `sim:` and `ptx:` devices
// alike.
#pragma once

#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/isa.h>

namespace tilepipe::mistakes {

enum class Counting : u8 {
  kRight,
  kNeverZeroed,
  kNoSyncBefore,
  kNoSyncAfter,
  kNoFence,
  kMisaligned
};

// Counts its threads into bins, finds the last of each, and lets one thread win a word.
struct Histogram {
  static constexpr int kBins = 4;
  enum Word : u8 { kLasts = kBins, kOwner = 2 * kBins, kWinners, kToken, kTokens, kWords };
  struct Params {
    GlobalPtr<u32> words;
    Counting how;
  };
  struct Smem {
    SMemArray<u32, kWords>::Storage words;
  };
  static constexpr BlockShape kShape{};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    using enum Counting;
    const int thread = isa::thread_index();
    const auto me = static_cast<u32>(thread + 1);
    const auto words = smem.words.view();
    if (thread < kWords && (p.how != kNeverZeroed || thread != 1)) words[thread].store(0);
    if (p.how != kNoSyncBefore) isa::sync_block();
    const SharedPtr<u32> bin{words[thread % kBins].address + (p.how == kMisaligned ? 2 : 0)};
    // blame: bad-shared-atomic
    isa::red<Combine::kAdd>(bin, 1);
    isa::red<Combine::kMax>(words[kLasts + thread % kBins], me);
    if (isa::atom_cas(words[kOwner], 0, 7) == 0) isa::red<Combine::kAdd>(words[kWinners], 1);
    // Each token is handed on once, but for the last.
    isa::red<Combine::kAdd>(words[kTokens], isa::atom_exch(words[kToken], 3));
    if (p.how != kNoFence) isa::fence_proxy_async();
    if (p.how != kNoSyncAfter) isa::sync_block();
    if (thread != 0) return;
    isa::bulk_store(p.words, words.ptr, kWords * sizeof(u32));
    isa::tma_store_commit();
    isa::tma_store_wait_read<0>();
  }
};

// Adds the least f32 to 0 in three ways.
struct SubnormalSums {
  using Params = GlobalPtr<float>;  // [8], zeros
  struct Smem {
    SMemArray<float, 4>::Storage values;
  };
  static constexpr BlockShape kShape{.threads = 1};

  TILEPIPE_DEVICE static void run(const Params& out, Smem& smem) {
    const auto least = bit_cast<float>(1);
    const SharedPtr<float> values = smem.values.view().ptr;
    values.store(Vector<float, 4>{});
    isa::red<Combine::kAdd>(values, least);
    out.store(values.load());
    isa::red<Combine::kAdd>(out + 1, least);
    isa::fence_proxy_async();
    isa::bulk_store<isa::TmaReduce::kAdd>(out + 4, values, 16);
    isa::tma_store_commit();
    isa::tma_store_wait_read<0>();
  }
};

enum class Writing : u8 { kBeside, kBefore, kAfter, kAtomicAfter };

// Reads words 0 to 4 through the read-only cache, and writes their sum to word 5. Barriers order
// all of it.
struct ReadOnlyWords {
  struct Params {
    GlobalPtr<u32> words;
    Writing when;
  };
  struct Smem {};
  static constexpr BlockShape kShape{.threads = 64};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    using enum Writing;
    const bool writer = isa::thread_index() == 40;
    // blame: written-before-nc
    if (writer && p.when == kBefore) (p.words + 2).store(9);
    isa::sync_block();
    // blame: written-before-nc
    const Vector<u32, 4> four = isa::ld_nc<4>(p.words);
    // blame: written-after-nc
    const u32 fifth = isa::ld_nc(p.words + 4);
    isa::sync_block();
    // An ordinary load must not stand in for the one before it.
    const u32 again = (p.words + 4).load();
    isa::sync_block();
    if (!writer) return;
    if (p.when == kAtomicAfter) isa::red<Combine::kAdd>(p.words + 4, 1);
    const u32 sum = four[0] + four[1] + four[2] + four[3] + fifth + again;
    // blame: written-after-nc
    (p.words + (p.when == kAfter ? 4 : 5)).store(sum);
  }
};

}  // namespace tilepipe::mistakes
